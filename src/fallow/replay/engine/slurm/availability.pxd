cimport cython
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint8_t
from libc.string cimport memmove

from fallow.replay.engine.common.heap cimport Heap
from fallow.replay.engine.common.layout cimport Layout
from fallow.replay.engine.slurm.candidates cimport NODE_BITS, Candidates
from fallow.replay.engine.slurm.occupancy cimport Occupancy
from fallow.replay.engine.slurm.outlook cimport Outlook
from fallow.replay.engine.slurm.preemption cimport BY_PRIORITY

cdef enum:
    MOST_ROWS = 256
    EXACT_BITS = 4


@cython.final
cdef class Availability:
    cdef Layout layout
    cdef Occupancy occupancy
    cdef Candidates candidates
    cdef Outlook outlook
    cdef Heap heap
    cdef int shape
    cdef int row
    cdef int64_t changes
    cdef int32_t[::1] changed
    cdef const int32_t[::1] outline
    cdef const int32_t[::1] lead
    cdef const int64_t[::1] amount
    cdef int32_t[::1] drawn
    cdef int64_t[::1] priority
    cdef int64_t[::1] synced
    cdef int64_t[:, ::1] bound
    cdef int64_t[:, ::1] order

    cdef void touch(self, int node) noexcept nogil
    @cython.locals(priority=int64_t)
    cdef int forecast(self, int job) noexcept nogil
    @cython.locals(exact=bint)
    cdef int64_t ready(self, int node, int64_t bound) noexcept nogil
    cdef void _draw(self) noexcept nogil
    @cython.locals(old=int, new=int)
    cdef void _redraw(self, int node) noexcept nogil
    @cython.locals(node_bits=int64_t)
    cdef inline int64_t _item(self, int node) noexcept nogil
    @cython.locals(low=int, high=int)
    cdef inline int _position(self, int64_t item) noexcept nogil
