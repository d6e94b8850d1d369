from libc.stdint cimport int32_t, int64_t, uint8_t


cdef class Layout:
    cdef readonly int nodes
    cdef readonly int resources
    cdef readonly const int64_t[:, ::1] capacity
    cdef readonly const int64_t[:, ::1] demand
    cdef readonly const int64_t[:, ::1] share
    cdef readonly const int32_t[::1] width
    cdef readonly const int32_t[::1] group
    cdef readonly const uint8_t[:, ::1] allowed

    cdef int64_t held(self, int shape, int resource, int nth) noexcept nogil
