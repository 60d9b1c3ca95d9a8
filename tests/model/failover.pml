/*
 * The loss of a lane, as "Rails" in docs/protocol.md describes it, from one sender to one receiver. Any lane but the
 * last may fail at any time, or be given up although it works. A packet that is in the network may still arrive after
 * its sender has destroyed its link, but not after its receiver has. The receiver's NIC acknowledges a packet before
 * its host can see it, and what the host has not seen is lost when the link is destroyed.
 *
 * With MESSAGES, the model checks that every message is delivered, once and in order. Otherwise it checks a batch of
 * writes: every byte is in place when the notice is sent, and no write lands afterwards. The notes themselves are taken
 * to be reliable, since each goes out on all lanes until one is confirmed.
 *
 * The checker must find no error in the model as it stands, and must find one in each of these broken variants:
 *   NO_WAIT       The sender goes on as soon as its own link is destroyed.
 *   NO_RECEIPT    The NIC's acknowledgement stands in for the pong.
 *   EARLY_COUNT   The receiver tells its count while it still takes packets from the lane.
 */

#define LANES 3
#ifdef MESSAGES
#define ITEMS 3
#else
#define ITEMS 2 /* slices */
#endif
#define PING ITEMS

chan network[LANES] = [ITEMS + 1] of { byte };
chan in_nic[LANES] = [ITEMS + 1] of { byte };
bool is_broken[LANES];
bool sender_ended[LANES];
bool receiver_ended[LANES];
bool has_note[LANES];     /* the receiver's `destroyed` */
byte count_in_note[LANES];
byte taken[LANES];
byte acknowledged[LANES]; /* these two are sets of items */
byte confirmed[LANES];
byte before_ping[LANES];
bool awaits_pong[LANES];

byte delivered;
byte placed;
bool has_noticed;

#define ALL ((1 << ITEMS) - 1)
#define BIT(item) (1 << (item))

#ifdef NO_RECEIPT
#define CONFIRMED(lane) acknowledged[lane]
#else
#define CONFIRMED(lane) confirmed[lane]
#endif
#ifdef NO_WAIT
#define MAY_GO_ON(lane) true
#else
#define MAY_GO_ON(lane) has_note[lane]
#endif

/* The fabric and the receiver, for one lane. */
proctype far_end(byte lane) {
  byte item;
end:
  do
  :: d_step { lane < LANES - 1 && !is_broken[lane] -> is_broken[lane] = true }
  :: d_step {
       nempty(network[lane]) && nfull(in_nic[lane]) && !receiver_ended[lane] ->
       network[lane] ? item;
       in_nic[lane] ! item;
       if
       :: item != PING && !is_broken[lane] -> acknowledged[lane] = acknowledged[lane] | BIT(item)
       :: else
       fi;
       item = 0
     }
  :: d_step {
       nempty(in_nic[lane]) && !receiver_ended[lane] ->
       in_nic[lane] ? item;
       if
       :: item == PING && !is_broken[lane] -> confirmed[lane] = before_ping[lane]; awaits_pong[lane] = false
       :: item == PING && is_broken[lane]
       :: else ->
#ifdef MESSAGES
          assert(item == delivered);
          delivered++;
          taken[lane]++
#else
          assert(!has_noticed);
          placed = placed | BIT(item)
#endif
       fi;
       item = 0
     }
  :: d_step {
       is_broken[lane] && !has_note[lane] ->
#ifndef EARLY_COUNT
       receiver_ended[lane] = true;
#endif
       count_in_note[lane] = taken[lane];
       has_note[lane] = true
     }
  od
}

#ifdef MESSAGES
/* The log holds the messages from `oldest` up to `next`. `first` is the first that the current lane has sent. */
proctype sender() {
  byte lane, first, oldest, next;
  do
  :: d_step { next < ITEMS && !sender_ended[lane] && nfull(network[lane]) -> network[lane] ! next; next++ }
  :: d_step {
       oldest < next && !awaits_pong[lane] && !sender_ended[lane] && nfull(network[lane]) ->
       network[lane] ! PING;
       awaits_pong[lane] = true;
       before_ping[lane] = BIT(next) - 1
     }
  :: d_step { oldest < next && !sender_ended[lane] && (CONFIRMED(lane) & BIT(oldest)) -> oldest++ }
  :: d_step { is_broken[lane] && !sender_ended[lane] -> sender_ended[lane] = true }
  :: d_step {
       sender_ended[lane] && MAY_GO_ON(lane) ->
       if
       :: has_note[lane] && first + count_in_note[lane] > oldest -> oldest = first + count_in_note[lane]
       :: else
       fi;
       first = oldest;
       next = oldest;
       lane++
     }
  :: oldest == ITEMS -> break
  od;
  assert(delivered == ITEMS)
}
#else
#define POST(lane) \
  :: d_step { \
       waiting != 0 && !sender_ended[lane] && nfull(network[lane]) -> \
       item = (waiting & 1 -> 0 : 1); \
       network[lane] ! item; \
       waiting = waiting & ~BIT(item); \
       posted[lane] = posted[lane] | BIT(item); \
       item = 0 \
     } \
  :: d_step { \
       waiting == 0 && (posted[lane] & ~before_ping[lane]) && !awaits_pong[lane] && !sender_ended[lane] && \
       nfull(network[lane]) -> \
       network[lane] ! PING; \
       awaits_pong[lane] = true; \
       before_ping[lane] = posted[lane] \
     } \
  :: d_step { \
       !sender_ended[lane] && (posted[lane] & CONFIRMED(lane)) -> \
       done = done | (posted[lane] & CONFIRMED(lane)); \
       posted[lane] = posted[lane] & ~done \
     } \
  :: d_step { is_broken[lane] && !sender_ended[lane] -> sender_ended[lane] = true } \
  :: d_step { \
       sender_ended[lane] && posted[lane] != 0 && MAY_GO_ON(lane) -> \
       waiting = waiting | posted[lane]; \
       posted[lane] = 0 \
     }

proctype sender() {
  byte waiting = ALL, done, item;
  byte posted[LANES];
  do
  POST(0)
  POST(1)
  POST(2)
  :: done == ALL -> break
  od;
  atomic { assert(placed == ALL); has_noticed = true }
}
#endif

init {
  atomic { run far_end(0); run far_end(1); run far_end(2); run sender() }
}
