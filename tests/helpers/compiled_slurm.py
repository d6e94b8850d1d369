"""The plain model's jobs and site, run in the compiled one."""

import numpy as np

from fallow.replay.engine.common.layout import Layout
from fallow.replay.engine.slurm import inputs
from fallow.replay.engine.slurm.caps import Caps
from fallow.replay.engine.slurm.controller import Controller
from fallow.replay.engine.slurm.nodes import Nodes
from fallow.replay.engine.slurm.pending import Pending
from fallow.replay.engine.slurm.pools import Pools
from fallow.replay.engine.slurm.preemption import Preemption
from fallow.replay.engine.slurm.priorities import Priorities
from fallow.replay.engine.slurm.state import ControllerState

NEVER = 2**63 - 1


def compiled_runs(entries, site, *, pooled=False):
    """As `plain_slurm.Controller.all_runs`."""

    def column(value, dtype=np.int64):
        return np.array([value(job) for job in entries], dtype)

    def masks(sets):
        return np.array([[node in own for node in range(len(site.sizes))] for own in sets], np.uint8).reshape(
            -1, len(site.sizes)
        )

    groups, numbers = list(dict.fromkeys(job.nodes for job in entries)), {job: nth for nth, job in enumerate(entries)}
    reservations = range(1 + max((window[0] for window in site.windows), default=0))
    queues = [*site.partitions, *reservations]
    asked = column(
        lambda job: (
            job.gpus * job.width,
            job.cpus * job.width,
            job.width,
            groups.index(job.nodes),
            job.reservation,
            job.qos,
        )
    )
    distinct, shape = np.unique(asked, axis=0, return_inverse=True)
    width, group, reservation, job_class = distinct[:, 2:].T.astype(np.int32, order="C")
    layout = Layout(
        capacity=np.array(site.sizes), demand=distinct[:, :2].copy(), width=width, group=group, allowed=masks(groups)
    )
    jobs = inputs.Jobs(
        **{name: column(lambda job: job.arrival) for name in ("submit", "arrival")},
        **{name: column(lambda job: NEVER) for name in ("eligible", "accrued")},
        cancelled=column(lambda job: min(job.cancelled, NEVER)),
        run=column(lambda job: job.run),
        limit=column(lambda job: job.limit),
        shape=shape.ravel().astype(np.int32),
        user=column(lambda job: site.users.index(job.user), np.int32),
        partition=column(lambda job: queues.index(job.reservation or job.partition), np.int32),
        first=column(lambda job: numbers[job.first or job], np.int32),
        array=column(lambda job: job.array, np.int32),
        requeues=column(lambda job: job.requeues, np.uint8),
    )
    waits = sorted((numbers[parent], numbers[job]) for job in entries if not job.first for parent in job.after)
    awaited = sorted({(parent, parent) for parent, _ in waits})
    links = inputs.Links(
        np.array(site.throttles, np.int32), *(np.array(rows, np.int32).reshape(-1, 2) for rows in (awaited, waits))
    )

    def by_user(values, default):
        return np.array([values.get(user, default) for user in site.users], float)

    def counters(measures, amount, ran):
        each, no = np.arange(len(entries) + 1, dtype=np.int32), np.zeros(len(site.users), np.uint8)
        return inputs.Counters(
            np.array(measures, np.uint8),
            no,
            no + 1,
            each[:-1],
            column(lambda job: ran, np.uint8),
            each,
            jobs.user,
            amount,
        )

    limited = {user: name for era in site.eras for user, (name, _) in era.caps.items()}
    gpus = column(lambda job: job.gpus * job.width, float)
    caps = counters([inputs.Measure[limited.get(user, "at_once").upper()] for user in site.users], gpus, True)
    rights = [
        [1 if nth in own.preempts else 2 * (nth in own.outranks) for nth in range(len(site.qos))] for own in site.qos
    ]
    classes = inputs.Classes(
        np.array(rights, np.uint8),
        np.array([inputs.Mode[(own.mode or "off").upper()] for own in site.qos], np.uint8),
        *(np.array([getattr(own, name) for own in site.qos]) for name in ("rank", "exempt", "grace")),
        np.array([own.no_reserve for own in site.qos], np.uint8),
    )
    eras = [
        inputs.Era(
            time=era.time,
            settings=era.settings,
            allowed=masks(nodes - era.removed for nodes in groups),
            members=masks(site.partitions.get(queue, frozenset()) - era.removed for queue in queues),
            weight=np.array(site.weights or [1] * len(site.sizes)),
            tier=column(lambda job: job.tier, np.int32),
            fixed_priority=column(lambda job: job.bonus, float),
            shares=np.append(1, by_user(era.shares, 1)),
            usage=np.append(0, by_user(era.usage, 0)),
            caps=by_user({user: most for user, (_, most) in era.caps.items()}, np.inf),
            spent=by_user(era.usage, 0),
            accrual_caps=by_user(era.ageing, np.inf),
            classes=classes,
        )
        for era in site.eras
    ]
    is_user = np.append(0, by_user({}, 1)).astype(np.uint8)
    priorities = Priorities(
        jobs, inputs.Tree(np.zeros(len(is_user), np.int32), is_user, jobs.user + 1, gpus), eras, caps.measure.any()
    )
    shapes = inputs.Shapes(reservation, job_class)
    windows = inputs.Windows(
        *np.array([window[1:4] for window in site.windows], np.int64).reshape(-1, 3).T.copy(),
        masks(window[4] for window in site.windows),
        np.array([[own != window[0] for own in reservations] for window in site.windows], np.uint8).reshape(
            -1, len(reservations)
        ),
    )
    preemption, lent = Preemption(jobs, layout, shapes, priorities.queue), np.array([0, 1], np.uint8)
    hardware = Pools(jobs, layout, shapes) if pooled else Nodes(jobs, layout, shapes, windows, preemption, 1, lent)
    pending = Pending(jobs, links, priorities, counters([0] * len(site.users), np.ones(len(entries)), False))
    state = ControllerState(jobs, hardware, pending, Caps(caps, jobs.limit), None)
    changes = [(moment, node, sign) for node, *span in site.down for moment, sign in zip(span, (1, -1), strict=True)]
    time, node, amount = np.array(sorted(changes), np.int64).reshape(-1, 3).T.copy()
    controller = Controller(state, jobs, inputs.Downtime(time, node.astype(np.int32), amount), eras)
    while controller.advance(100):
        pass
    whole = enumerate(zip(jobs.eligible[jobs.first].tolist(), state.start, state.end, strict=True))
    cut = [(*row[:4], True) for row in state.attempts.table().tolist()]
    return sorted([*cut, *((number, *times, False) for number, times in whole if times[1] >= 0)])
