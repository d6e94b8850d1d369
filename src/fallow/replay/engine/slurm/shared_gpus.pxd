cimport cython
from libc.stdint cimport int32_t


@cython.final
cdef class SharedGpus:
    cdef int slots_per_gpu
    cdef int most
    cdef int scratch
    cdef int32_t[::1] count
    cdef const int32_t[::1] slots
    cdef int32_t[:, ::1] free
    cdef int32_t[:, ::1] holder
    cdef int32_t[:, ::1] with_free
    cdef readonly int32_t[::1] gpu_of

    cdef void seat(self, int job, int node, int whole) noexcept nogil
    cdef void unseat(self, int job, int node) noexcept nogil
    cdef int look_ahead(self, int node) noexcept nogil
    @cython.locals(unused=int)
    cdef int unused(self, int node) noexcept nogil
    @cython.locals(widest=int)
    cdef int widest(self, int node) noexcept nogil
    cdef void _change(self, int node, int gpu, int slots) noexcept nogil
