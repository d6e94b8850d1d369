cimport cython
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint8_t

from fallow.replay.engine.slurm.caps cimport FREE, HELD
from fallow.replay.engine.slurm.state cimport ControllerState


@cython.final
cdef class MainLoop:
    cdef ControllerState state
    cdef int depth
    cdef int partition_depth
    cdef int64_t min_age
    cdef uint8_t[::1] failed
    cdef int32_t[::1] seen

    @cython.locals(open_jobs=int, depth=int)
    cdef bint run(self, bint full) noexcept nogil


@cython.final
cdef class BackfillLoop:
    cdef ControllerState state
    cdef int most_tests
    cdef int most_per_user
    cdef int most_per_partition
    cdef int most_starts
    cdef int most_bookings
    cdef int64_t min_age
    cdef int64_t cycle
    cdef int64_t[::1] user_cycle
    cdef int32_t[::1] user_tests
    cdef int32_t[::1] partition_tests
    cdef int32_t[::1] partition_bookings
    cdef int32_t[::1] passed
    cdef int passed_count
    cdef int booked_count

    @cython.locals(tests=int, starts=int, verdict=int, matures=int64_t)
    cdef int64_t run(self) noexcept nogil
    cdef inline bint _within_quota(self, int job) noexcept nogil
    cdef inline bint _starts(self, int job) noexcept nogil
