cimport cython
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint64_t

from fallow.replay.engine.common.heap cimport Heap
from fallow.replay.engine.slurm.availability cimport Availability
from fallow.replay.engine.slurm.bookings cimport Bookings
from fallow.replay.engine.slurm.candidates cimport NODE_BITS, Candidates, lowest_bit
from fallow.replay.engine.slurm.hardware cimport BOOKED, HOPELESS, MISSED
from fallow.replay.engine.slurm.occupancy cimport Occupancy
from fallow.replay.engine.slurm.outlook cimport Outlook
from fallow.replay.engine.slurm.ranking cimport Ranking
from fallow.replay.engine.slurm.reservations cimport Reservations
from fallow.replay.engine.slurm.selection cimport Selector

cdef enum:
    FIRST_BATCH_S = 30


@cython.final
cdef class Planner:
    cdef Occupancy occupancy
    cdef Availability availability
    cdef Candidates candidates
    cdef Outlook outlook
    cdef Ranking running
    cdef Reservations reservations
    cdef Selector selector
    cdef Bookings bookings
    cdef Heap heap
    cdef bint modern
    cdef bint busy_first
    cdef int64_t batch_step
    cdef int64_t resolution
    cdef int64_t window
    cdef int64_t now
    cdef int64_t window_end
    cdef int64_t stands_until
    cdef int row
    cdef int shape
    cdef int width
    cdef int edge
    cdef int64_t length
    cdef int64_t since
    cdef uint64_t[::1] offered

    cdef void begin(self, int64_t now, int64_t window_end) noexcept nogil
    @cython.locals(clash=bint, earliest=int64_t)
    cdef int book(self, int job, int64_t length) noexcept nogil
    cdef inline bint _in_window(self, int64_t moment) noexcept nogil
    cdef inline int64_t _gap_from(self, int node, int64_t start, int64_t length) noexcept nogil
    cdef inline bint _is_open(self, int node) noexcept nogil
    cdef inline int64_t _note(self, int64_t time, int64_t worst) noexcept nogil
    @cython.locals(at=int)
    cdef int64_t _earliest(self) noexcept nogil
    @cython.locals(freed=int64_t)
    cdef inline int64_t _next_try(self) noexcept nogil
    @cython.locals(gone=int64_t, moment=int64_t, needed=int64_t, at=int, first=int)
    cdef int64_t _will_run(self, int64_t until) noexcept nogil
    @cython.locals(word=uint64_t)
    cdef void _offer(self, int at, int64_t moment) noexcept nogil
    @cython.locals(base=int64_t, batch=int64_t)
    cdef int64_t _end_of_batch(self, int64_t gone, int64_t needed, int64_t until) noexcept nogil
    cdef inline int _first_end_from(self, int at, int64_t moment) noexcept nogil
    cdef inline bint _makes_room(self, int at) noexcept nogil
