"""Process 1 of the sandbox: it starts a control plane and a node, then runs the command."""

import json
import os
import resource
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.kubernetes import cgroups, images, tools
from tests.support.kubernetes.control_plane import SERVICE_NETWORK, ControlPlane
from tests.support.kubernetes.processes import eventually, flags

NAME, ADDRESS, POD_NETWORK = "test-node", "10.244.0.1", "10.244.0.0/24"
KUBECONFIG_VARIABLE = "BREAKEVEN_TEST_NODE"

_CONTAINERD_SOCKET = "/run/containerd/containerd.sock"
# The kubelet wants these, and they belong to the whole machine. It is shown files that say so.
_KERNEL_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}


def main(folder, command):
    if os.getpid() != 1:
        sys.exit("error: this runs only inside tests.support.kubernetes.sandbox")
    conda, debian = tools.from_conda_forge(tools.NODE), tools.from_debian(tools.DEBIAN)
    env = _environment(conda, debian)
    socket.sethostname(NAME)
    _isolate_files()
    _make_network(env)
    with ControlPlane(folder, ADDRESS) as plane:
        _start_containerd(plane, conda, debian, env)
        with ThreadPoolExecutor() as threads:
            loading = threads.submit(_load_images, folder / "images", env)
            cluster = plane.start()
            loading.result()
        _start_kubelet(plane, conda, env)
        eventually(lambda: cluster.answers(f"/api/v1/nodes/{NAME}"))
        _start_services(plane, conda, env, cluster.env["KUBECONFIG"])
        cluster.kubectl("wait", f"node/{NAME}", "--for=condition=Ready", "--timeout=120s")
        env = {**cluster.env, KUBECONFIG_VARIABLE: cluster.env["KUBECONFIG"]}
        child = subprocess.Popen(command, env=env)
        while (ended := os.wait())[0] != child.pid:  # orphans come to process 1
            pass
        return os.waitstatus_to_exitcode(ended[1])


def _environment(conda, debian):
    programs = [conda / "bin", *(debian / name for name in ("usr/bin", "usr/sbin", "bin"))]
    libraries = [*debian.glob("usr/lib/*-linux-gnu"), *debian.glob("lib/*-linux-gnu")]
    return {
        "PATH": os.pathsep.join([*map(str, programs), "/usr/sbin", "/usr/bin", "/sbin", "/bin"]),
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
    }


def _mount(*arguments):
    subprocess.run(["mount", *arguments], check=True)


def _isolate_files():
    _mount("--make-rshared", "/")
    for hard_coded in ("/run", "/var/lib", "/var/log"):
        _mount("-t", "tmpfs", "tmpfs", hard_coded)
    _mount("-t", "sysfs", "sysfs", "/sys")
    cgroups.mount_as_root()
    for machine_wide in ("/proc/sys/vm", "/proc/sys/kernel", "/proc/sys/fs", "/sys/module"):
        _mount("--bind", "-o", "ro", machine_wide, machine_wide)
    for setting, value in _KERNEL_SETTINGS.items():
        stand_in = Path("/run") / setting.replace("/", ".")
        stand_in.write_text(f"{value}\n")
        _mount("--bind", stand_in, f"/proc/sys/{setting}")


def _make_network(env):
    """A bridge for the pods, with no way out."""
    steps = f"""
        link set lo up
        link add cni0 address 02:00:00:00:00:01 type bridge
        address add {ADDRESS}/24 dev cni0
        link set cni0 up
        route add {SERVICE_NETWORK} dev cni0
    """
    subprocess.run(["ip", "-batch", "-"], input=steps, text=True, env=env, check=True)
    # Replies between two pods on the bridge must pass the rules that undo a Service's address.
    bridge_filter = Path("/proc/sys/net/bridge/bridge-nf-call-iptables")
    if not bridge_filter.exists():
        sys.exit("error: cannot run a Kubernetes node: run `modprobe br_netfilter` first")
    bridge_filter.write_text("1")
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")


def _start_containerd(plane, conda, debian, env):
    networks = plane.folder / "cni"
    networks.mkdir()
    addresses = {"type": "host-local", "subnet": POD_NETWORK, "routes": [{"dst": SERVICE_NETWORK}]}
    bridge = {"type": "bridge", "bridge": "cni0", "isGateway": True, "ipam": addresses}
    network = {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}
    (networks / "pods.conflist").write_text(json.dumps(network))
    settings = plane.folder / "containerd.toml"
    settings.write_text(f"""
        version = 2
        root = "{plane.folder}/containerd"
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{images.PAUSE_IMAGE}"
        disable_apparmor = true
        restrict_oom_score_adj = true
        cni = {{ bin_dir = "{conda}/lib/cni", conf_dir = "{networks}" }}
    """)
    plane.run(debian / "usr/bin/containerd", *flags(config=settings), env=env)
    eventually(Path(_CONTAINERD_SOCKET).exists)


def _load_images(folder, env):
    def ctr(*arguments):
        command = ["ctr", "--address", _CONTAINERD_SOCKET, "--namespace", "k8s.io", "images"]
        subprocess.run([*command, *arguments], env=env, check=True, stdout=subprocess.DEVNULL)

    for archive in sorted(folder.iterdir()):
        ctr("import", archive)
        archive.unlink()
    for name in images.PRODUCT_IMAGES:
        ctr("tag", f"{name}:{images.VERSION}", f"{name}:{images.NEXT_VERSION}")


def _start_kubelet(plane, conda, env):
    kubeconfig = plane.kubeconfig("kubelet", f"CN=system:node:{NAME},O=system:nodes")
    settings = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": f"unix://{_CONTAINERD_SOCKET}",
        "tlsCertFile": f"{plane.folder}/kubelet.crt",
        "tlsPrivateKeyFile": f"{plane.folder}/kubelet.key",
        "authentication": {"x509": {"clientCAFile": str(plane.authority.certificate)}},
        "clusterDNS": [ADDRESS],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "syncFrequency": "5s",  # how soon a changed Secret shows in a pod
        # Take the machine as it is, and change nothing about it.
        "protectKernelDefaults": True,
        "failSwapOn": False,
        "failCgroupV1": False,
        "oomScoreAdj": 0,
        "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
        "makeIPTablesUtilChains": False,
        "volumePluginDir": f"{plane.folder}/volume-plugins",
        # A full disk must cost neither pods nor images, which cannot be pulled again.
        "evictionHard": {"memory.available": "100Mi"},
        "imageGCHighThresholdPercent": 100,
    }
    (plane.folder / "kubelet.json").write_text(json.dumps(settings))
    options = flags(
        config=plane.folder / "kubelet.json",
        kubeconfig=kubeconfig,
        root_dir=plane.folder / "kubelet",
        node_ip=ADDRESS,
    )
    plane.run(conda / "bin/kubelet", *options, env=env)


def _start_services(plane, conda, env, admin):
    # Connection tracking is sized for the whole machine, and zero leaves it as it is.
    untouched = ["max_per_core", "tcp_timeout_established", "tcp_timeout_close_wait"]
    options = flags(
        kubeconfig=plane.kubeconfig("proxy", "CN=system:kube-proxy"),
        proxy_mode="nftables",
        cluster_cidr=POD_NETWORK,
        oom_score_adj=0,
        **{f"conntrack_{setting}": 0 for setting in untouched},
    )
    plane.run(conda / "bin/kube-proxy", *options, env=env)
    # Answers are cached for 30 s, the longest that usual clusters do, so discovery is slow.
    zone = plane.folder / "Corefile"
    zone.write_text(f"""
        cluster.local {{
            bind {ADDRESS}
            kubernetes {{
                kubeconfig {admin} test
                ttl 30
            }}
            cache 30 {{
                denial 1024 1 1
            }}
        }}
    """)
    plane.run(conda / "bin/coredns", "-conf", zone, env=env)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
