cimport cython
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memmove

cdef enum:
    SLACK = 1024


@cython.final
cdef class Ranking:
    cdef int head
    cdef int tail
    cdef bint tied
    cdef int64_t[::1] key
    cdef const int64_t[::1] tie
    cdef int32_t[::1] jobs
    cdef int32_t[::1] spare

    cdef void insert(self, int job, int64_t key) noexcept nogil
    cdef void remove(self, int job) noexcept nogil
    cdef bint resort(self) noexcept nogil
    cdef int position(self, int job) noexcept nogil
    cdef int first_from(self, int64_t key) noexcept nogil
    cdef inline bint _precedes(self, int job, int other) noexcept nogil
    cdef void _sort(self, int begin, int end) noexcept nogil
