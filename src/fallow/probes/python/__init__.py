"""Reading the stacks of a running CPython from outside, without stopping it. docs/architecture.md says why."""
