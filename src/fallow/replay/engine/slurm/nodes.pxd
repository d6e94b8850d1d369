cimport cython
from libc.stdint cimport INT64_MAX, int64_t, uint64_t

from fallow.replay.engine.common.heap cimport Heap
from fallow.replay.engine.common.layout cimport Layout
from fallow.replay.engine.slurm.availability cimport Availability
from fallow.replay.engine.slurm.bookings cimport Bookings
from fallow.replay.engine.slurm.candidates cimport Candidates, bit_count, lowest_bit
from fallow.replay.engine.slurm.hardware cimport Hardware
from fallow.replay.engine.slurm.occupancy cimport Occupancy
from fallow.replay.engine.slurm.outlook cimport Outlook
from fallow.replay.engine.slurm.planner cimport Planner
from fallow.replay.engine.slurm.preemption cimport Preemption
from fallow.replay.engine.slurm.reservations cimport Reservations
from fallow.replay.engine.slurm.selection cimport Selector
from fallow.replay.engine.slurm.victims cimport Victims


@cython.final
cdef class Nodes(Hardware):
    cdef readonly Occupancy occupancy
    cdef Preemption preemption
    cdef Reservations reservations
    cdef Outlook outlook
    cdef Candidates candidates
    cdef Availability availability
    cdef Selector selector
    cdef Planner planner
    cdef Bookings bookings
    cdef Victims victims
    cdef Heap heap
    cdef object shapes
    cdef int cpus
    cdef const uint64_t[:, ::1] members
    cdef uint64_t[::1] closed

    cdef bint could_preempt(self, int job, bint planned) noexcept nogil
    cdef void seat_chosen(self, int job) noexcept nogil
    cdef void replan(self, int job, int64_t planned_end) noexcept nogil
    cdef void touch(self, int job) noexcept nogil
    @cython.locals(word=uint64_t)
    cdef void _narrow(self, int job, bint planned) noexcept nogil
    cdef bint _take_listed(self, int job) noexcept nogil
