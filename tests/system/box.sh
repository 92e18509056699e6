#!/bin/bash
# A throw-away container with a real systemd and no network. Writes go to a tmpfs, and vanish.
# Usage: box.sh NAME up TREE [NSPAWN OPTION...] | NAME exec COMMAND... | NAME down
set -euo pipefail
name=$1 verb=$2
shift 2
cgroup=$(findmnt -n -t cgroup2 -o TARGET | sed -n 1p)/$name

init_pid() { # only ever read from the box's own cgroup
  local pid
  for pid in $(cat "$cgroup/payload/init.scope/cgroup.procs" 2>/dev/null); do
    grep -qP '^NSpid:.*\t1$' "/proc/$pid/status" && echo "$pid" && return
  done
  return 1
}

wait_until_empty() {
  for _ in $(seq 300); do
    grep -q 'populated 0' "$cgroup/cgroup.events" && return
    sleep 0.1
  done
  return 1
}

case $verb in
up)
  mkdir "$cgroup"
  # First the cgroup, then a cgroup namespace: nspawn sees a pure v2 host whose root is that
  # cgroup, and can reach no other. It reads /proc/1/cgroup, hence the pid namespace.
  (
    echo $BASHPID >"$cgroup/cgroup.procs"
    exec setsid unshare --mount --propagation private --cgroup --pid --fork --mount-proc \
      "$0" "$name" boot "$@"
  ) </dev/null &
  for _ in $(seq 600); do
    pid=$(init_pid) && [[ -S /proc/$pid/root/run/dbus/system_bus_socket ]] && exit
    kill -0 $! 2>/dev/null || break
    sleep 0.1
  done
  exit 1
  ;;
boot)
  (($$ == 1)) || exit 2 # only inside the namespaces that `up` made
  mount -n -t tmpfs tmpfs /run
  mount -n -t tmpfs tmpfs /sys/fs/cgroup
  mount -n -t cgroup2 cgroup2 /sys/fs/cgroup
  mkdir -p /run/box
  mount -n -t tmpfs tmpfs /run/box
  mkdir /run/box/{upper,work,root}
  mount -n -t overlay overlay -o "lowerdir=$1,upperdir=/run/box/upper,workdir=/run/box/work" /run/box/root
  exec systemd-nspawn --quiet --boot --directory /run/box/root --machine "$name" --register=no \
    --keep-unit --private-network --link-journal=no --resolv-conf=off --timezone=off \
    --console=read-only "${@:2}"
  ;;
exec)
  pid=$(init_pid)
  mkdir -p "$cgroup/payload/exec.scope"
  echo $$ >"$cgroup/payload/exec.scope/cgroup.procs"
  exec nsenter --target "$pid" --all env -i HOME=/root LANG=C.UTF-8 SYSTEMD_PAGER= \
    PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$@"
  ;;
down)
  [[ -d $cgroup ]] || exit 0
  if pid=$(init_pid); then kill -s RTMIN+4 "$pid"; fi # power off
  wait_until_empty || { echo 1 >"$cgroup/cgroup.kill" && wait_until_empty; }
  find "$cgroup" -depth -type d -exec rmdir {} +
  ;;
*) exit 2 ;;
esac
