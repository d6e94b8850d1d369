"""The same calls as script.c."""

from array import array

from mpi4py import MPI

world = MPI.COMM_WORLD
other, out, got, total = 1 - world.rank, array("i", [world.rank + 1]), array("i", [0]), 0
for _ in range(3):
    world.Barrier()
for _ in range(4):
    got[0] = out[0]
    world.Bcast(got, 1)
    total += got[0]
for _ in range(5):
    world.Allreduce(out, got)
    total += got[0]
for _ in range(6):
    world.Sendrecv(out, other, 0, got, other, 0)
    total += got[0]
for _ in range(7):
    requests = [world.Irecv(got, other, 1), world.Isend(out, other, 1)]
    MPI.Request.Waitall(requests)
    total += got[0]
world.Send(out, other, 2)
world.Probe(other, 2)
world.Iprobe(other, 2)
world.Recv(got, other, 2)
total += got[0]
requests[0].Test()
world.Split(0, other).Reduce(out, got, root=1)
if world.rank == 0:
    print(total + got[0])
