cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t

cdef enum:
    FREE = 0
    HELD_AFTER_TEST = 1
    HELD = 2


@cython.final
cdef class Caps:
    cdef bint any
    cdef int64_t epoch
    cdef int64_t[::1] left
    cdef const uint8_t[::1] tested
    cdef const int32_t[::1] kind
    cdef const int32_t[::1] offset
    cdef const int32_t[::1] counter
    cdef const int64_t[::1] amount
    cdef int64_t[::1] judged_at
    cdef uint8_t[::1] verdicts

    cdef void count(self, int job, int sign) noexcept nogil
    cdef int verdict(self, int job) noexcept nogil
