cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t

from fallow.replay.engine.slurm.availability cimport Availability
from fallow.replay.engine.slurm.candidates cimport NODE_BITS, Candidates
from fallow.replay.engine.slurm.occupancy cimport Occupancy
from fallow.replay.engine.slurm.outlook cimport Outlook
from fallow.replay.engine.slurm.preemption cimport OFF, Preemption
from fallow.replay.engine.slurm.selection cimport Selector


@cython.final
cdef class Victims:
    cdef Availability availability
    cdef Candidates candidates
    cdef Occupancy occupancy
    cdef Outlook outlook
    cdef Preemption preemption
    cdef Selector selector
    cdef int passes
    cdef bint strict_order
    cdef int count
    cdef int32_t[::1] jobs
    cdef int32_t[::1] overlap
    cdef uint8_t[::1] fitting
    cdef uint8_t[::1] is_chosen

    @cython.locals(found=int, at=int)
    cdef bint could_make_room(self, int job) noexcept nogil
    @cython.locals(total=int, removed=int)
    cdef void choose(self, int job) noexcept nogil
    @cython.locals(removed=int, hosts=int)
    cdef int _remove_until_room(self, int shape) noexcept nogil
    cdef void _reorder(self, int removed) noexcept nogil
    @cython.locals(found=int)
    cdef int _seats_on(self, int job, bint chosen) noexcept nogil
    cdef inline bint _is_candidate(self, int node) noexcept nogil
