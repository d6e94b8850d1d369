cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t, uint8_t


@cython.final
cdef class FairTree:
    cdef int count
    cdef int users
    cdef int rank
    cdef int ranked
    cdef int64_t period
    cdef int64_t settled_at
    cdef double decay
    cdef const int32_t[::1] parent
    cdef const double[::1] shares
    cdef const uint8_t[::1] is_user
    cdef const int32_t[::1] leaf
    cdef const double[::1] billing
    cdef int32_t[::1] children
    cdef int32_t[::1] first_child
    cdef double[::1] rate
    cdef double[::1] recent
    cdef double[::1] usage
    cdef double[::1] level
    cdef readonly double[::1] factor

    cdef void charge(self, int job, int64_t now, int sign) noexcept nogil
    @cython.locals(faded=double, steady=double, fresh=double)
    cdef void settle(self, int64_t now) noexcept nogil
    cdef void _rank_all(self) noexcept nogil
    cdef void _rank(self, int account, bint tied) noexcept nogil
