"""The page of an MPI profile."""

from fallow.mpi.profile import SHORTEST_RECLAIMED_S, MpiProfile
from fallow.report.mpi import summary as mpi
from fallow.report.render.charts import AMBER, GREY, RED, Figure, figure
from fallow.report.render.figures import span
from fallow.report.render.page import render


def mpi_page(profile: MpiProfile) -> str:
    figures = {"heat-map": _heat_map(profile), "lengths-chart": _lengths(profile)}
    return render("mpi.html", profile=profile, mpi=mpi, figures=figures)


def _heat_map(profile: MpiProfile) -> Figure:
    heat = profile.heat_map
    scale, unit = (
        (1, "seconds") if profile.run_s < 600 else (60, "minutes") if profile.run_s < 36000 else (3600, "hours")
    )
    trace = {
        "type": "heatmap",
        "z": heat.wait_pct,
        "y": [str(rank) for rank in heat.first_ranks],
        "x0": heat.bin_s / scale / 2,
        "dx": heat.bin_s / scale,
        "zmin": 0,
        "zmax": 100,
        "colorscale": [[0, "#eef3ee"], [0.5, AMBER], [1, RED]],
        "colorbar": {"ticksuffix": "%", "thickness": 12, "outlinewidth": 0},
        "hoverongaps": False,
        "hovertemplate": "Rank %{y} at %{x:.3g}: %{z:.0f}% waiting<extra></extra>",
    }
    across = {"type": "linear", "title": {"text": f"Time since MPI_Init, {unit}"}, "range": [0, profile.run_s / scale]}
    upward = {"type": "category", "autorange": "reversed", "fixedrange": True, "title": {"text": "Rank"}, "nticks": 17}
    return figure([trace], "Rank", across, yaxis=upward, hovermode="closest")


def _lengths(profile: MpiProfile) -> Figure:
    rows = profile.wait_lengths.to_dicts()
    used = [nth for nth, row in enumerate(rows) if row["waits"]] or [0]
    rows = rows[: used[-1] + 2]
    trace = {
        "type": "bar",
        "x": [f"{span(row['from_s'])}–{span(row['to_s'])}" if row["to_s"] else "longer" for row in rows],
        "y": [round(row["wait_pct"], 3) for row in rows],
        "customdata": [row["waits"] for row in rows],
        "marker": {"color": [AMBER if row["from_s"] >= SHORTEST_RECLAIMED_S else GREY for row in rows]},
        "hovertemplate": "%{y:.1f}% of the time, in %{customdata:,} waits<extra></extra>",
    }
    across = {"type": "category", "title": {"text": "Length of a wait"}}
    return figure([trace], "% of the ranks' time", across, showlegend=False)
