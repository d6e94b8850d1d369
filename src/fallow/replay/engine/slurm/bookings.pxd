cimport cython
from libc.stdint cimport INT64_MAX, int32_t, int64_t


@cython.final
cdef class Bookings:
    cdef int32_t[::1] count
    cdef int64_t[:, ::1] begins
    cdef int64_t[:, ::1] ends
    cdef int32_t[::1] nodes
    cdef int booked

    cdef void clear(self) noexcept nogil
    @cython.locals(joins_earlier=bint, joins_later=bint)
    cdef void add(self, int node, int64_t begin, int64_t end) noexcept nogil
    cdef int64_t first_begin(self, int node) noexcept nogil
    cdef int64_t earliest(self, int node, int64_t start, int64_t length) noexcept nogil
    cdef int64_t first_end_after(self, int node, int64_t moment) noexcept nogil
    @cython.locals(first=int64_t)
    cdef int64_t first_change_after(self, int64_t moment) noexcept nogil
