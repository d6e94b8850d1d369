import time

from mpi4py.futures import MPIPoolExecutor


def f(x):
    time.sleep(x)
    return x


if __name__ == "__main__":
    with MPIPoolExecutor() as e:
        print(list(e.map(f, [4, 0.01])))  # one long task: master and one worker idle for 4 s
