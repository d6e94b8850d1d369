cimport cython
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint8_t

from fallow.replay.engine.slurm.caps cimport FREE, HELD
from fallow.replay.engine.slurm.hardware cimport Hardware
from fallow.replay.engine.slurm.pending cimport Pending
from fallow.replay.engine.slurm.ranking cimport Ranking
from fallow.replay.engine.slurm.state cimport ControllerState

cdef enum:
    BOOKINGS_AT_ONCE = 8


@cython.final
cdef class MainLoop:
    cdef ControllerState state
    cdef Ranking queue
    cdef int depth
    cdef int partition_depth
    cdef int64_t min_age
    cdef uint8_t[::1] failed
    cdef int32_t[::1] seen

    @cython.locals(depth=int)
    cdef void run(self, bint full) noexcept nogil
    cdef inline bint _takes(self, int entry) noexcept nogil
    cdef inline bint _is_old_enough(self, int entry) noexcept nogil
    cdef inline bint _any_open(self) noexcept nogil


@cython.final
cdef class BackfillLoop:
    cdef ControllerState state
    cdef Hardware hardware
    cdef Pending pending
    cdef Ranking queue
    cdef int most_tests
    cdef int most_per_user
    cdef int most_per_partition
    cdef int most_starts
    cdef int most_bookings
    cdef int most_tasks
    cdef int64_t min_age
    cdef int64_t cycle
    cdef int tests
    cdef int64_t[::1] user_cycle
    cdef int32_t[::1] user_tests
    cdef int32_t[::1] partition_tests
    cdef int32_t[::1] partition_bookings
    cdef int32_t[::1] passed
    cdef int32_t[::1] passed_tasks
    cdef int passed_count
    cdef int booked_count
    cdef int unsure_count

    @cython.locals(starts=int, verdict=int, matures=int64_t)
    cdef int64_t run(self) noexcept nogil
    @cython.locals(left=int)
    cdef inline int _quota(self, int entry) noexcept nogil
    cdef inline int _tests_for(self, int entry, int wanted) noexcept nogil
    cdef inline void _spend(self, int entry, int tests) noexcept nogil
    cdef inline bint _takes(self, int entry) noexcept nogil
    @cython.locals(tasks=int)
    cdef inline void _pass(self, int entry) noexcept nogil
    @cython.locals(tested=int)
    cdef void _book_next(self) noexcept nogil
