cimport cython
from libc.stdint cimport INT64_MAX, int64_t

from fallow.replay.engine.textbook.backfill cimport Backfill
from fallow.replay.engine.textbook.joblist cimport JobList
from fallow.replay.engine.textbook.planner cimport SlotPlanner
from fallow.replay.engine.textbook.state cimport EngineState


cdef class Conservative(Backfill):
    cdef int depth
    cdef readonly bint reached_depth
    cdef bint job_ended
    cdef JobList booked
    cdef SlotPlanner planner

    @cython.locals(follows_twin=bint)
    cdef int _compress(self) except -1
    cdef int _start_due(self) except -1
