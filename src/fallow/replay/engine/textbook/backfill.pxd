cimport cython
from libc.stdint cimport INT64_MAX, int64_t

from fallow.replay.engine.textbook.joblist cimport JobList
from fallow.replay.engine.textbook.state cimport EngineState


cdef class Backfill:
    cdef EngineState state
    cdef JobList queue
    cdef int64_t wake_at

    cdef int admit(self, int job) except -1
    cdef int ended(self, int job) except -1
    cdef int overran(self, int job, int64_t old_end) except -1
    cdef int schedule(self) except -1
    cdef int enqueue(self, int job) except -1
    cdef int dequeue(self, int job) except -1


cdef class Easy(Backfill):
    cdef JobList candidates
    cdef bint settled
    cdef int64_t shadow

    @cython.locals(alone=bint)
    cdef int admit(self, int job) except -1
    cdef int _settle(self) except -1
    cdef int _backfills(self, int job) except -1


cdef class ShortestFirst(Easy):
    pass
