#!/usr/bin/env bash
# Runs the release build, unchanged, between two Soft-RoCE guests that are joined only to each other.
#
#   test-two-hosts.sh [CHECK...]
#
# If CQPOLL_BIN names a folder, the programs are taken from there and nothing is built.
# shellcheck disable=SC2317 # most functions are called by name, some of them from the other guest
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/packages.sh

all_checks=(messages one_sided lossy_reads unequal_mtus traffic_class doctor narrow_path short_outage long_outage
  dead_guest)
checks=("${@:-${all_checks[@]}}")
bin=${CQPOLL_BIN:-build/release/bin}

if [[ -z ${RXE_GUEST:-} ]]; then
  for check in "${checks[@]}"; do
    [[ " ${all_checks[*]} " == *" $check "* ]] || { echo "The checks are: ${all_checks[*]}" >&2 && exit 2; }
  done
  need_packages "${build_packages[@]}" "${test_packages[@]}" tcpdump
  [[ -n ${CQPOLL_BIN:-} ]] || build release
  RXE_TIMEOUT=1200 exec tools/rxe-run --pair "CQPOLL_BIN=$(printf %q "$bin") tools/test-two-hosts.sh ${checks[*]}"
fi

peer_timeout_s=10
flags=(--urma_backend=verbs "--urma_peer_timeout_ms=${peer_timeout_s}000")
perf_port=7001
memory_port=7002
logs=$(mktemp -d)

# Both guests run this script. The first makes the checks, and the second does what the first asks with on_peer.

fail() {
  echo "$*" >&2
  exit 1
}

# Like sleep, but it starts no process, which is costly on an emulated CPU.
exec {silence}<> <(:)
pause() { read -r -t "$1" -u "$silence" || true; }

now_ms() { echo $((${EPOCHREALTIME/./} / 1000)); }

# await COMMAND...: repeats the command until it succeeds.
await() {
  local deadline=$((SECONDS + 60))
  until "$@"; do
    ((SECONDS < deadline)) || fail "Gave up waiting for: $*"
    pause 0.1
  done
}

# on_peer COMMAND...: runs a command or function in the other guest. It uses no network, so it works during an outage.
on_peer() {
  local status
  ask_peer "$@"
  await test -f "$RXE_SHARED/status"
  status=$(<"$RXE_SHARED/status")
  rm "$RXE_SHARED/status"
  return "$status"
}

ask_peer() {
  printf '%s\n' "$@" >"$RXE_SHARED/request.new"
  mv "$RXE_SHARED/request.new" "$RXE_SHARED/request"
}

on_both() { "$@" && on_peer "$@"; }

obey_first_guest() {
  local request status
  while true; do
    until [[ -f $RXE_SHARED/request ]]; do pause 0.1; done
    mapfile -t request <"$RXE_SHARED/request"
    rm "$RXE_SHARED/request"
    status=0
    "${request[@]}" || status=$?
    echo "$status" >"$RXE_SHARED/status.new"
    mv "$RXE_SHARED/status.new" "$RXE_SHARED/status"
  done
}

# Programs in the background

declare -A pids=()

# start NAME COMMAND...: its output goes to $logs/NAME.
start() {
  : >"$logs/$1"
  "${@:2}" >>"$logs/$1" 2>&1 &
  pids[$1]=$!
}

is_running() { kill -0 "${pids[$1]}" 2>/dev/null; }
has_ended() { ! is_running "$1"; }
require_running() { is_running "$1" || fail "$1 has ended: $(tail -n 3 "$logs/$1")"; }

# has_printed NAME PATTERN [TIMES]: fails the check if the program has ended.
has_printed() {
  require_running "$1"
  (($(grep -c "$2" "$logs/$1") >= ${3:-1}))
}

# stop NAME: returns the program's status.
stop() {
  local pid=${pids[$1]}
  unset "pids[$1]"
  kill "$pid" 2>/dev/null || true
  wait "$pid"
}

stop_all() {
  local name
  for name in "${!pids[@]}"; do stop "$name" || true; done
}

# start_perf_server [FLAG...]
start_perf_server() {
  start perf_server "$bin/cqpoll" perf "--listen=$RXE_ADDR:$perf_port" "${flags[@]}" "$@"
  (await has_printed perf_server 'listening on')
}

start_memory_server() {
  start memory_server "$bin/one_sided_peer" serve "$RXE_ADDR:$memory_port" "${flags[@]}"
  (await has_printed memory_server 'listening on')
}

# Clients

# perf FLAG...: succeeds if each size carried some messages over verbs, all of them unchanged.
perf() {
  timeout 60 "$bin/cqpoll" perf "--connect=$RXE_PEER_ADDR:$perf_port" --verify --json --seconds=1 "${flags[@]}" "$@" |
    tee "$logs/perf" || return
  [[ -s $logs/perf ]] && ! grep -qv '"backend":"verbs".*"messages":[1-9][0-9]*,"errors":0,' "$logs/perf"
}

read_and_write() { timeout 60 "$bin/one_sided_peer" once "$RXE_PEER_ADDR:$memory_port" "${flags[@]}"; }

doctor() { timeout 60 "$bin/cqpoll" doctor "--peer=$RXE_PEER_ADDR:$perf_port" "${flags[@]}"; }

# expect_failure COMMAND...: the program must itself report a failure, and not crash or hang.
expect_failure() {
  local status=0
  "$@" || status=$?
  ((status == 1)) || fail "Expected the status 1, but got $status from: $*"
}

# Leaves three connections open: one with messages, one with reads and writes, and an idle one.
start_clients() {
  on_peer start_perf_server
  on_peer start_memory_server
  start echoing "$bin/cqpoll" perf "--connect=$RXE_PEER_ADDR:$perf_port" --verify --size=16K --seconds=600 --v=1 \
    "${flags[@]}"
  start busy "$bin/one_sided_peer" repeat "$RXE_PEER_ADDR:$memory_port" "${flags[@]}"
  start idle "$bin/one_sided_peer" idle "$RXE_PEER_ADDR:$memory_port" "${flags[@]}"
  await has_printed echoing 'is open'
  await has_printed idle 'connected'
  await has_printed busy 'correctly'
}

# Call this as the peer falls silent. An error in the first second would mean that the peer was not silent.
expect_clients_to_fail() {
  local began name elapsed_ms
  began=$(now_ms)
  while ((${#pids[@]} > 0)); do
    pause 0.1
    elapsed_ms=$(($(now_ms) - began))
    for name in "${!pids[@]}"; do
      ((elapsed_ms < (peer_timeout_s + 3) * 1000)) || fail "$name had not ended after $elapsed_ms ms"
      has_ended "$name" || continue
      echo "$name ended after $elapsed_ms ms: $(tail -n 1 "$logs/$name")"
      expect_failure stop "$name"
      ((elapsed_ms > 1000)) || fail "$name ended too soon"
    done
  done
  ! grep -q 'arrived changed' "$logs/echoing" || fail "A message was corrupted"
  for name in busy idle; do
    grep -q 'the connection failed' "$logs/$name" || fail "$name ended for another reason than its connection"
  done
}

# The link

rdma_mtu_is() { [[ $(ibv_devinfo -d rxe0) =~ active_mtu:[[:space:]]*$1\  ]]; }

# set_mtu ETHERNET_MTU RDMA_MTU
set_mtu() { ip link set eth0 mtu "$1" && (await rdma_mtu_is "$2"); }

# lose_frames_above BYTES: in both directions. The action is `trap`, because `drop` would tell the sender.
lose_frames_above() {
  tc -batch - <<RULES
qdisc add dev eth0 clsact
filter add dev eth0 ingress basic match "meta(pkt_len gt $1)" action trap
filter add dev eth0 egress basic match "meta(pkt_len gt $1)" action trap
RULES
}

has_lost_incoming_frames() { [[ $(tc -s filter show dev eth0 ingress) =~ Sent\ [1-9] ]]; }

mend_link() { tc qdisc del dev eth0 clsact; }

# capture COMMAND...: records the headers of the RoCE v2 packets that pass while the command runs.
capture() {
  start tcpdump tcpdump -i eth0 -p -s 64 -B 16384 --immediate-mode -Z root -w "$logs/pcap" udp dst port 4791
  await has_printed tcpdump 'listening on'
  "$@"
  stop tcpdump
  grep -q '^0 packets dropped by kernel' "$logs/tcpdump" || fail "The capture has gaps: $(<"$logs/tcpdump")"
}

# expect_packets some|no DESCRIPTION FILTER: looks in the last capture.
expect_packets() {
  local count
  count=$(tcpdump -r "$logs/pcap" -Z root --count "$3" 2>"$logs/count") || fail "$(<"$logs/count")"
  count=${count%% *}
  echo "$count $2"
  if [[ $1 == some ]]; then ((count > 0)); else ((count == 0)); fi || fail "Expected $1 $2"
}

# A packet's UDP length exceeds its payload by the headers and the checksum, which take less than 64 bytes.
expect_path_mtu() {
  local host
  for host in "$RXE_ADDR" "$RXE_PEER_ADDR"; do
    expect_packets some "packets of $1 bytes from $host" "src $host and udp[4:2] > $1"
  done
  expect_packets no "longer packets" "udp[4:2] > $1 + 64"
}

expect_dscp() {
  local host
  for host in "$RXE_ADDR" "$RXE_PEER_ADDR"; do
    expect_packets some "packets with DSCP $1 from $host" "src $host and ip[1] >> 2 = $1"
  done
  expect_packets no "packets with another DSCP" "ip[1] >> 2 != $1"
}

# The checks. Each begins with a sound link, MTUs of 1500, and no programs running.

check_messages() {
  on_peer start_perf_server
  perf --pattern=echo --size=64,4K,1M
  perf --pattern=stream --size=64,4K,1M
}

check_one_sided() {
  on_peer start_memory_server
  capture read_and_write
  # The opcode is the first byte after the UDP header. Operations done in software would be long SENDs.
  expect_packets some "RDMA READ requests" 'udp[8] = 12'
  expect_packets some "first packets of an RDMA WRITE" 'udp[8] = 6'
  expect_packets no "first packets of a long SEND" 'udp[8] = 0'
}

# A device repeats a read whose response was lost. If "done" has not waited, the server has reused the memory by then.
check_lossy_reads() {
  on_peer start_memory_server
  lose_frames_above 1024
  start reader "$bin/one_sided_peer" once "$RXE_PEER_ADDR:$memory_port" "${flags[@]}"
  await has_lost_incoming_frames
  pause 0.5 # time for the server to act on a "done" that has come too early
  mend_link
  await has_ended reader
  cat "$logs/reader"
  stop reader
}

large_transfers() { perf --pattern=echo --size=1M && perf --pattern=stream --size=1M && read_and_write; }

check_unequal_mtus() {
  on_both set_mtu 9000 4096
  on_peer start_perf_server
  capture perf --size=1M
  expect_path_mtu 4096
  on_peer stop_all

  set_mtu 1500 1024
  on_peer rdma_mtu_is 4096
  echo "The RDMA MTUs are now 1024 at $RXE_ADDR and 4096 at $RXE_PEER_ADDR"
  on_both start_perf_server
  on_both start_memory_server
  # A virtio card accepts frames above its MTU, so only the capture shows that none were sent.
  capture on_both large_transfers
  expect_path_mtu 1024
}

check_traffic_class() {
  on_peer start_perf_server
  capture perf --size=4K
  expect_dscp 0
  on_peer stop_all

  on_peer start_perf_server --urma_traffic_class=106
  capture perf --size=4K --urma_traffic_class=106
  expect_dscp 26
}

check_doctor() {
  on_peer start_perf_server
  doctor
}

# Both ports have an MTU of 9000, but the path between them carries only 1500, as behind a misconfigured switch.
check_narrow_path() {
  on_both set_mtu 9000 4096
  on_peer start_perf_server
  doctor >"$logs/doctor" 2>&1 || fail "The doctor rejects the sound path: $(<"$logs/doctor")"
  lose_frames_above 1514
  perf --size=64
  expect_failure perf --size=1M
  expect_failure doctor
  on_peer stop_all

  on_peer start_perf_server --urma_mtu=1024
  perf --size=1M --urma_mtu=1024
}

check_short_outage() {
  local outage_s=$((peer_timeout_s / 3)) before rounds
  start_clients
  lose_frames_above 0
  before=$(grep -c correctly "$logs/busy")
  pause "$outage_s"
  rounds=$(grep -c correctly "$logs/busy")
  mend_link
  ((rounds <= before + 1)) || fail "The traffic went on during the outage"

  await has_printed busy correctly $((rounds + 2))
  require_running idle
  require_running echoing
  stop echoing || fail "echoing failed: $(<"$logs/echoing")"
  echo "All three connections have survived an outage of $outage_s s"
}

check_long_outage() {
  local began
  start_clients
  lose_frames_above 0
  began=$SECONDS
  expect_clients_to_fail
  # The clients may give up early, but the outage is to outlast the servers' patience too.
  while ((SECONDS - began <= peer_timeout_s + 1)); do pause 0.5; done
  mend_link
  await busybox ping -q -c 1 -W 1 "$RXE_PEER_ADDR" >/dev/null
  perf --size=64,1M
  read_and_write
}

# A forced power-off ends no process and closes no socket, so the survivor hears nothing.
check_dead_guest() {
  start_clients
  ask_peer busybox poweroff -f
  await test ! -f "$RXE_SHARED/request"
  expect_clients_to_fail
}

[[ $RXE_GUEST == 1 ]] || obey_first_guest

failed=()
for check in "${all_checks[@]}"; do # in this order, because the last leaves no peer
  [[ " ${checks[*]} " == *" $check "* ]] || continue
  echo "== $check"
  began=$SECONDS
  on_peer stop_all
  on_both set_mtu 1500 1024
  mend_link 2>/dev/null || true
  # The subshell runs as a job, because `set -e` has no effect on the left of ||.
  (
    trap stop_all EXIT
    "check_$check"
  ) &
  outcome=passed
  wait $! || { outcome=FAILED && failed+=("$check"); }
  echo "== $check $outcome in $((SECONDS - began)) s"
done
((${#failed[@]} == 0)) || fail "These checks failed: ${failed[*]}"
echo "All the checks passed."
