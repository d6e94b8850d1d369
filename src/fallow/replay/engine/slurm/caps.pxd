cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t

cdef enum:
    FREE = 0
    HELD_AFTER_TEST = 1
    HELD = 2

# Measure, as in inputs.py.
cdef enum:
    AT_ONCE = 0
    RUN_TIME = 1
    BUDGET = 2
    SAFE_BUDGET = 3


@cython.final
cdef class Caps:
    cdef bint any
    cdef bint timed
    cdef int64_t epoch
    cdef int64_t settled_at
    cdef double decay
    cdef const double[::1] cap
    cdef const uint8_t[::1] measure
    cdef const uint8_t[::1] tested
    cdef const uint8_t[::1] decays
    cdef const int32_t[::1] kind
    cdef const uint8_t[::1] ran
    cdef const int32_t[::1] offset
    cdef const int32_t[::1] counter
    cdef const double[::1] amount
    cdef const int64_t[::1] limit
    cdef int32_t[::1] jobs
    cdef double[::1] held
    cdef double[::1] committed
    cdef double[::1] since
    cdef double[::1] spent
    cdef int64_t[::1] judged_at
    cdef uint8_t[::1] verdicts

    cdef void add(self, int job, int64_t now) noexcept nogil
    cdef void remove(self, int job, int64_t start, int64_t now) noexcept nogil
    @cython.locals(elapsed=double)
    cdef void settle(self, int64_t now) noexcept nogil
    cdef int verdict(self, int job) noexcept nogil
    cdef inline bint _exceeds(self, int job, int at) noexcept nogil
    cdef inline bint _may_ease(self, int job, int at) noexcept nogil
