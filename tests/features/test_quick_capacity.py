"""Limits as each kind of engine shows them, the plan for them, and what no test may do to a real kernel."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from containerboot.base.cgroups import count_memory_kills, read_limits
from containerboot.base.limits import MIB
from containerboot.features.capacity.plan import LEAST_MIB, plan_receive_buffer, plan_runtime
from tests.fakes.entrypoint import soon

V2 = "1 0 0:1 / {0}/v2 rw shared:4 - cgroup2 cgroup2 rw\n"
V1 = "2 0 0:2 /docker/a {0}/memory ro - cgroup cgroup rw,memory\n"
V1 += "3 0 0:3 /docker/a {0}/cpu ro - cgroup cgroup rw,cpu,cpuacct\n"
IN_V1 = "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n0::/\n"


@pytest.mark.parametrize(
    ("cgroup", "mounts", "files", "expected"),
    [
        ("0::/\n", V2, {"v2/memory.max": "268435456", "v2/cpu.max": "50000 100000"}, (256 * MIB, 0.5, 0)),
        ("0::/\n", V2, {"v2/memory.max": "max", "v2/cpu.max": "max 100000"}, (None, None, 0)),
        (
            "0::/pod/app\n",
            V2,
            {
                "v2/pod/memory.max": "134217728",
                "v2/pod/cpu.max": "200000 100000",
                "v2/pod/app/memory.max": "268435456",
                "v2/pod/app/memory.events": "oom 5\noom_kill 2\noom_group_kill 7\n",
            },
            (128 * MIB, 2, 2),
        ),
        (
            IN_V1,
            V2 + V1,
            {
                "memory/memory.stat": "rss 1\nhierarchical_memory_limit 201326592\n",
                "memory/memory.oom_control": "oom_kill_disable 0\noom_kill 1\n",
                "cpu/cpu.cfs_quota_us": "25000",
                "cpu/cpu.cfs_period_us": "100000",
            },
            (192 * MIB, 0.25, 1),
        ),
        (
            IN_V1,
            V1,
            {
                "memory/memory.stat": "hierarchical_memory_limit 9223372036854771712\n",
                "cpu/cpu.cfs_quota_us": "-1",
                "cpu/cpu.cfs_period_us": "100000",
            },
            (None, None, 0),
        ),
        ("", "", {}, (None, None, 0)),
    ],
    ids=["v2", "v2 with none", "a parent in v2", "v1", "v1 with none", "no cgroups"],
)
def test_limits_and_kills_are_read(tmp_path, cgroup, mounts, files, expected):
    for name, text in (files | {"cgroup": cgroup, "mountinfo": mounts.format(tmp_path)}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (*read_limits(str(tmp_path)), count_memory_kills(str(tmp_path))) == expected


@given(
    st.none() | st.integers(1, 2**40),
    st.none() | st.floats(0.001, 64),
    st.sets(st.sampled_from(["GOGC", "GOMEMLIMIT", "GOMAXPROCS"])),
    st.booleans(),
)
def test_the_users_values_win_and_the_heap_stays_within_the_limit(memory_bytes, cores, given_names, serves):
    chosen = plan_runtime(memory_bytes, cores, dict.fromkeys(given_names, "1"), serves=serves)
    assert given_names.isdisjoint(chosen)
    assert ("GOMEMLIMIT" in chosen) == bool(memory_bytes and "GOMEMLIMIT" not in given_names)
    if "GOMEMLIMIT" in chosen:
        assert LEAST_MIB <= int(chosen["GOMEMLIMIT"].removesuffix("MiB")) <= max(memory_bytes // MIB - 24, LEAST_MIB)


@pytest.mark.parametrize(
    ("mib", "cores", "environ", "expected"),
    [
        (256, None, {}, 768 * 1024),
        (511, None, {"GOMEMLIMIT": "", "GOGC": "50"}, 768 * 1024),
        (512, None, {}, None),
        (0, None, {}, None),
        (256, 4, {}, None),
        (256, None, {"GOMEMLIMIT": "1GiB"}, None),
    ],
)
def test_buffers_shrink_only_where_our_own_tight_limit_on_the_heap_costs_cpu(mib, cores, environ, expected):
    assert plan_receive_buffer(mib * MIB or None, cores, environ) == expected


def test_a_full_table_of_connections_is_a_notice(sandbox):
    """Its size is the whole machine's, so no lab may make it small."""
    sandbox.shorten("limits").sidecar(TS_USERSPACE="false")
    sandbox.kernel.set_sysctl("net.netfilter.nf_conntrack_max", 1000)
    entrypoint = sandbox.start()
    sandbox.kernel.set_sysctl("net.netfilter.nf_conntrack_count", 995)
    entrypoint.await_log("table of connections is full, at 1,000").await_ready()
    sandbox.kernel.set_sysctl("net.netfilter.nf_conntrack_count", 10)
    soon(lambda: "No longer a notice: limit connections" in entrypoint.log)
