cimport cython
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint64_t
from libc.string cimport memmove

from fallow.replay.engine.slurm.candidates cimport NODE_BITS


@cython.final
cdef class Bookings:
    cdef int64_t window_end
    cdef int32_t[::1] count
    cdef int64_t[:, ::1] begins
    cdef int64_t[:, ::1] ends
    cdef int32_t[::1] nodes
    cdef int booked
    cdef uint64_t[::1] bits
    cdef int64_t[::1] edges
    cdef int edge_count

    cdef void clear(self, int64_t window_end) noexcept nogil
    @cython.locals(joins_earlier=bint, joins_later=bint)
    cdef void add(self, int node, int64_t begin, int64_t end) noexcept nogil
    @cython.locals(low=int, high=int)
    cdef int edge_from(self, int64_t edge) noexcept nogil
    cdef int64_t first_change_after(self, int64_t moment) noexcept nogil
    cdef void _mark(self, int node, int64_t time, bint is_end, bint joins) noexcept nogil
