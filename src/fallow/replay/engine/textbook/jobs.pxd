from libc.stdint cimport int32_t, int64_t


cdef class JobArrays:
    cdef readonly int count
    cdef readonly int users
    cdef readonly const int64_t[::1] arrival
    cdef readonly const int64_t[::1] run
    cdef readonly const int64_t[::1] limit
    cdef readonly const int64_t[::1] size
    cdef readonly const int32_t[::1] shape
    cdef readonly const int32_t[::1] user
    cdef readonly const double[::1] weight
