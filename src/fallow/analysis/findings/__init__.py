"""What jobs did that could be better. docs/findings.md gives each rule and its thresholds."""
