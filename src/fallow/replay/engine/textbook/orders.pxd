cimport cython
from libc.math cimport log2
from libc.stdint cimport int64_t

from fallow.replay.engine.textbook.jobs cimport JobArrays


cdef class QueueOrder:
    cdef readonly JobArrays jobs

    cpdef int64_t rank(self, int job, int64_t estimate) except? -1


cdef class SmallestFirst(QueueOrder):
    cdef int64_t ageing_s
    cdef int64_t seen
    cdef int64_t[::1] seen_by_area

    @cython.locals(area_class=int, smaller=int64_t)
    cpdef int64_t rank(self, int job, int64_t estimate) except? -1
