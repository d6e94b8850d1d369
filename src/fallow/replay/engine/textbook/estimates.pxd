from libc.stdint cimport int32_t, int64_t

from fallow.replay.engine.textbook.jobs cimport JobArrays


cdef class Estimator:
    cdef readonly JobArrays jobs

    cpdef int64_t estimate(self, int job) except -1
    cpdef int64_t correct(self, int job, int64_t estimate) except -1
    cpdef int observe(self, int job) except -1


cdef class Exact(Estimator):
    pass


cdef class LastTwo(Estimator):
    cdef int64_t[:, ::1] recent
    cdef int32_t[::1] overruns
    cdef int64_t[::1] extensions
