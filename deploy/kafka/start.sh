#!/bin/bash
# Starts a Kafka that is its own controller. The arguments are the image's own start command.
#
# After a kill, the new broker would first lead the partitions in the dead one's name, and then lose
# them for a moment. Kafka writes no commit or abort marker to a partition without a leader, so a
# transaction that ended then would stop that partition's readers for good. So the controller runs
# alone first, until it has forgotten the last broker.
set -eu

controller=${KAFKA_CONTROLLER_QUORUM_VOTERS#*@}

# Sends UnregisterBroker, version 0, and prints the two bytes of the answer's error code.
unregister() (
    exec 3<>"/dev/tcp/${controller%:*}/${controller##*:}"
    # The size, the request's key and version, a correlation id, no client id, and the broker.
    printf -v broker '\\x%02x' "$KAFKA_NODE_ID"
    printf '%b' "\x00\x00\x00\x10\x00\x40\x00\x00\x00\x00\x00\x01\xff\xff\x00\x00\x00\x00$broker\x00" >&3
    timeout 5 head -c 15 <&3 | od -An -tu1 -j13 | tr -s ' '
)

if [ -e "$KAFKA_LOG_DIRS/meta.properties" ]; then
    env -u KAFKA_ADVERTISED_LISTENERS KAFKA_PROCESS_ROLES=controller \
        KAFKA_LISTENERS="$KAFKA_CONTROLLER_LISTENER_NAMES://$controller" "$@" &
    alone=$!
    trap 'kill -KILL $alone; exit 143' TERM INT
    # No error, or BROKER_ID_NOT_REGISTERED.
    until [[ $(unregister 2>/dev/null) =~ ^\ 0\ (0|102)$ ]]; do
        kill -0 $alone 2>/dev/null || { echo "Kafka's controller ended while starting." >&2; exit 1; }
        sleep 0.2
    done
    kill -KILL $alone
    wait $alone 2>/dev/null || true
    trap - TERM INT
fi
exec "$@"
