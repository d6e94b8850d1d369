from libc.stdint cimport int64_t


cdef class Placement:
    cpdef int64_t score(self, int node, int64_t left) except -1


cdef class BestFit(Placement):
    pass


cdef class Spread(Placement):
    pass
