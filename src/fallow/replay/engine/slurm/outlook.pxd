cimport cython
from libc.stdint cimport INT64_MAX, int64_t, uint8_t

from fallow.replay.engine.common.layout cimport Layout
from fallow.replay.engine.slurm.occupancy cimport Occupancy
from fallow.replay.engine.slurm.preemption cimport NEVER, OFF, SUSPEND, Preemption
from fallow.replay.engine.slurm.shared_gpus cimport SharedGpus


@cython.final
cdef class Outlook:
    cdef Layout layout
    cdef Occupancy occupancy
    cdef Preemption preemption
    cdef SharedGpus shared_gpus
    cdef int job
    cdef int shape
    cdef bint preempts
    cdef int copy
    cdef int64_t[::1] room
    cdef uint8_t[::1] picked

    cdef void focus(self, int job) noexcept nogil
    cdef bint is_gone(self, int other) noexcept nogil
    @cython.locals(time=int64_t)
    cdef int64_t ready(self, int node, int resource, int64_t amount) noexcept nogil
    cdef int64_t room_at(self, int node, int resource, int64_t moment) noexcept nogil
    cdef bint fits_without_picked(self, int node) noexcept nogil
    cdef inline bint _fits(self, int resource, int64_t amount) noexcept nogil
    cdef inline void _begin(self, int node, bint only_picked) noexcept nogil
    cdef inline void _leave(self, int64_t seat) noexcept nogil
    cdef inline void _free(self, int64_t seat, bint lent, bint kept) noexcept nogil
