"""Run a corpus on a real Slurm, as one node on loopback, and compare it with a plain run.

    apt-get install slurmctld slurmd slurm-client munge
    python tests/jobs/slurm_loopback.py        # as root, which slurmd needs

Twenty clips, one of them damaged, are processed by the real pipeline in four shards, and one job is
stopped twice in the middle of a video, with a warning and without. The daemons, their keys and
their state are in a temporary directory, and the daemons are stopped at the end.
"""

import getpass
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fake_models import read_files, truncate_file, write_clip

import hvx
from hvx.jobs.inputs import find_videos
from hvx.jobs.shards import select_shard

LONG_CLIP_FRAMES = 400
SLURM_CONF = """
ClusterName=hvx
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={root}/munge.socket,cred_expire=10
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd.pid
SlurmctldLogFile={root}/slurmctld.log
SlurmdLogFile={root}/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
JobRequeue=0
KillWait=2
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=64000
PartitionName=main Nodes=ALL Default=YES State=UP
"""


def capture_stdout(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def wait_until(description, condition, timeout_seconds=200):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"timed out waiting for {description}")
        time.sleep(0.2)


@contextmanager
def run_in_background(*command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def run_slurm(root):
    host = socket.gethostname().partition(".")[0]
    # Slurm listens on the address of the machine's name.
    if not socket.gethostbyname(host).startswith("127."):
        sys.exit(f"{host} is not a loopback name, so Slurm would be open to the network")
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        ports = a.getsockname()[1], b.getsockname()[1]
    conf, key, user = root / "slurm.conf", root / "munge.key", getpass.getuser()
    conf.write_text(SLURM_CONF.format(host=host, ports=ports, user=user, root=root))
    os.environ["SLURM_CONF"] = str(conf)
    # Version 2 of the plugin would need systemd, even with no limits to enforce.
    (root / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    # The same number of threads everywhere gives the same rounding.
    os.environ["OMP_NUM_THREADS"] = "1"
    key.touch(0o600)
    key.write_bytes(os.urandom(128))
    files = [f"--{name}-file={root}/munge.{name}" for name in ("key", "pid", "seed")]
    with ExitStack() as daemons:
        log = daemons.enter_context((root / "daemons.log").open("w"))
        munged = "munged", "--foreground", f"--socket={root}/munge.socket", *files
        daemons.enter_context(run_in_background(*munged, stderr=log))
        wait_until("munge", (root / "munge.socket").exists, 20)
        for daemon in ("slurmctld", "slurmd"):
            daemons.enter_context(run_in_background(daemon, "-D", stdout=log, stderr=log))
        try:
            wait_until("the node", lambda: capture_stdout("sinfo", "-h", "-o%T") == "idle", 60)
            yield
        except BaseException:
            print((root / "daemons.log").read_text()[-3000:])
            raise
        finally:
            capture_stdout("scancel", "--partition=main")
            wait_until("the jobs to end", lambda: not capture_stdout("squeue", "-h"), 90)


def count_stored_frames(directory):
    try:
        return len(hvx.load(directory, partial=True))
    except hvx.HvxError:
        return 0


def main():
    Path("boxes").mkdir()
    frame_counts = {f"{n:02}": 4 + n // 2 for n in range(18)} | {
        "long": LONG_CLIP_FRAMES,
        "damaged": 30,
    }
    for seed, (name, frames) in enumerate(frame_counts.items()):
        write_clip(Path(f"videos/{name}.mkv"), frames, seed, 160, 120)
        # The green person's box. With external detections, the paper's preset needs no weights.
        boxes = (f"{frame},1,79,39,30,69,1\n" for frame in range(1, frames + 1))
        Path(f"boxes/{name}.txt").write_text("".join(boxes))
    truncate_file(Path("videos/damaged.mkv"))
    keys = ["input=videos", "preset=paper", "detections=boxes", "export=mots", "device=cpu"]
    command = [sys.executable, "-m", "hvx.run", *keys]
    videos = find_videos("videos", Path("cluster"))
    [shard] = [n for n in range(4) for video in select_shard(videos, n, 4) if "long" in video.path]

    with run_slurm(Path.cwd()):
        print(capture_stdout("sinfo", "--version"), flush=True)
        launch = ["-m", "output=cluster", "shards=4", "shard=range(4)", "hydra/launcher=slurm"]
        resources = ["hydra.launcher.gpus_per_node=null", "hydra.launcher.cpus_per_task=1"]
        with run_in_background(*command[:3], *launch, *keys, *resources) as launcher:
            wait_until("a chunk of the long video", lambda: count_stored_frames("cluster/long"))
            job = capture_stdout("squeue", "-h", "-o%F").split()[0] + f"_{shard}"
            # What Slurm sends to a submitit job that it is about to pre-empt.
            subprocess.run(["scancel", "--signal=USR2", f"{job}.0"], check=True)
            wait_until(
                "the requeue",
                lambda: "Restarts=1" in capture_stdout("scontrol", "show", "job", job),
            )
            stop = count_stored_frames("cluster/long")
            print(f"job {job} was requeued at frame {stop} of {LONG_CLIP_FRAMES}", flush=True)
            wait_until("the next chunk", lambda: count_stored_frames("cluster/long") > stop)
            # As Slurm pre-empts by default: SIGTERM and SIGKILL, with no warning before them.
            subprocess.run(["scontrol", "requeue", job], check=True)
            print(f"and with no warning at frame {count_stored_frames('cluster/long')}", flush=True)
            assert launcher.wait(300) == 1, "the damaged clip must fail the launch"

    [log] = Path("cluster/.logs").glob(f"*/{job}_0_log.out")
    print(log.read_text())
    assert log.read_text().count("long: resuming at frame") == 2
    assert subprocess.run([*command, "output=plain"], capture_output=True).returncode == 1
    complete_names = [
        Path(video.result_directory).name for video in videos if "damaged" not in video.path
    ]
    for name in complete_names:
        actual, expected = hvx.load(f"cluster/{name}"), hvx.load(f"plain/{name}")
        assert actual.ids and actual.labels().equal(expected.labels()), name
        assert read_files(Path("cluster", name)) == read_files(Path("plain", name)), name
    status = capture_stdout(sys.executable, "-m", "hvx.status", "input=videos", "output=cluster")
    print(status)
    assert "failed  damaged" in status and "19 done, 1 failed, 0 pending" in status
    print(f"all {len(complete_names)} complete results equal the plain run's")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="hvx-slurm-") as directory:
        # munge requires that every user can access its socket.
        Path(directory).chmod(0o755)
        os.chdir(directory)
        main()
