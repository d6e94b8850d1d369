cimport cython
from libc.stdint cimport int32_t, int64_t

from fallow.replay.engine.common.layout cimport Layout
from fallow.replay.engine.slurm.shared_gpus cimport SharedGpus


@cython.final
cdef class Occupancy:
    cdef Layout layout
    cdef SharedGpus shared_gpus
    cdef const int32_t[::1] shape
    cdef int64_t[:, ::1] room
    cdef int64_t[::1] down
    cdef int32_t[::1] seated
    cdef readonly int64_t[::1] offset
    cdef readonly int32_t[::1] assigned

    cdef void add(self, int job, int sign) noexcept nogil
    cdef bint could_host(self, int node, int shape) noexcept nogil
