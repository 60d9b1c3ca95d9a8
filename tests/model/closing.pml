/*
 * The end of an open connection on a device, as "Closing" in docs/protocol.md describes it.
 *
 * Either side, or both, may close or abort at any time. Messages are sent from other threads, so a message may be
 * accepted before the close and reach the poller after it. A packet is first posted, then arrives, and is polled later
 * still, so the hang-up on the TCP socket can overtake it. A side may be paused from the start, which the model
 * reduces to granting no credit. With ABANDON, a side may drop its last handle, and it then drops the messages that
 * arrive.
 *
 * The model checks three things:
 *   If a side ends with no error, every message that either side accepted has been delivered.
 *   If nobody aborts or drops a message, both sides end with no error.
 *   Once a side has closed or aborted, both sides end. The model has no timers, so no timeout helps them. The one
 *   exception is a peer that stays paused and does not close, which is entitled to hold up the close.
 *
 * The checker must find no error in the model as it stands, and must find one in each of these broken variants:
 *   END_OVERTAKES     The end-of-stream does not wait for messages that are on their way from other threads.
 *   END_IS_ENOUGH     A side calls the close graceful although the peer has not answered with `end seen`.
 *   EARLY_HANG_UP     A side hangs up when its `end seen` is posted, and does not wait until that packet has arrived.
 *   NO_FLUSH          A side decides how the connection ended as soon as the peer hangs up.
 *   PAUSE_HOLDS       A pause is not suspended while the side closes.
 *   LATE_ABORT_ERROR  A handler's abort stops delivery at once, but records its error only in a later task. This variant
 *                     needs ABORT_IN_HANDLER, which lets a message handler abort too, at the cost of many more states.
 *   END_SEEN_AFTER_DROP  A side that has dropped a message still answers with `end seen`. This variant needs ABANDON.
 */

/* How many messages each side may send. */
#ifndef MESSAGES_0
#define MESSAGES_0 2
#endif
#ifndef MESSAGES_1
#define MESSAGES_1 1
#endif
/* The window does not grow here; credits.pml covers growth. Half of this window is one credit. */
#ifndef WINDOW
#define WINDOW 2
#endif

#define peer (1 - me)

/* A packet has a number of messages, an end-of-stream, an answer to one, and the credits that it grants. */
chan posted[2] = [2 * WINDOW + 1] of { byte, bool, byte, byte };  /* by the side that sends */
chan arrived[2] = [2 * WINDOW + 1] of { byte, bool, byte, byte }; /* by the side that receives */

mtype = { live, flushing, ended, not_yet, queued, sent, acknowledged, confirmed };

typedef Side {
  mtype phase = live;
  mtype own_end = not_yet;      /* It becomes queued, and then sent. */
  mtype own_end_seen = not_yet; /* It becomes queued, sent, acknowledged by the device, and confirmed by a poll. */
  byte accepted;                /* The messages that send() has taken. */
  byte on_their_way;            /* The accepted messages that have not reached the poller yet. */
  byte backlog;                 /* The messages that the poller has not put in a packet yet. */
  byte delivered;               /* The peer's messages that the handler has been given. */
  byte credits = WINDOW;
  byte owed;
  bit accepts = true;           /* send() still takes messages. */
  bit close_task, abort_task;   /* The task is in the poller's queue. */
  bit wants_to_send;            /* Something has asked the poller to look for packets to send. */
  bit paused, closing, discarding, failed, got_end, got_end_seen, abandoned, dropped, got_dropped
}
Side side[2];
#define my side[me]

bool someone_aborted, someone_dropped;

/* These variables are used within one step, and are no part of the state. */
hidden byte messages, granted, has_end, has_end_seen, has_frames;

#ifdef PAUSE_HOLDS
#define WITHHOLDS my.paused
#else
#define WITHHOLDS (my.paused && !my.closing)
#endif

#ifdef END_OVERTAKES
#define MAY_END my.closing
#else
#define MAY_END (my.closing && my.on_their_way == 0)
#endif

#ifdef END_IS_ENOUGH
#define IS_GRACEFUL my.got_end
#else
#define IS_GRACEFUL (my.got_end && my.got_end_seen)
#endif

#ifdef EARLY_HANG_UP
#define END_SEEN_IS_OUT (my.own_end_seen != not_yet && my.own_end_seen != queued)
#else
#define END_SEEN_IS_OUT (my.own_end_seen == confirmed)
#endif

/* The answer to an end-of-stream. */
#define END_SEEN 1
#define DROPPED 2
#ifdef END_SEEN_AFTER_DROP
#define ANSWER END_SEEN
#else
#define ANSWER (my.dropped -> DROPPED : END_SEEN)
#endif

#define CAN_SEND_FRAMES (my.credits > 0 && (my.backlog > 0 || my.own_end == queued))
#define HAS_PACKET (CAN_SEND_FRAMES || my.own_end_seen == queued || (my.owed > 0 && !WITHHOLDS))

inline begin_close(me) {
  my.closing = true;
  my.accepts = false;
  my.wants_to_send = true
}

/*
 * From here on, the side sends nothing and no more packets arrive. It still polls the packets that have arrived. The
 * model clears the variables that no longer matter, so that the search has fewer states.
 */
inline shut_down(me) {
  my.phase = flushing;
  my.accepts = false;
  my.own_end = not_yet; my.own_end_seen = not_yet;
  my.on_their_way = 0; my.backlog = 0; my.credits = 0; my.owed = 0;
  my.close_task = false; my.wants_to_send = false; my.paused = false; my.closing = false
}

/* The side reports the outcome to its user, and hangs up. */
inline finish(me) {
  if
  :: IS_GRACEFUL && !my.failed && !my.dropped ->
    assert(my.delivered == side[peer].accepted && side[peer].delivered == my.accepted)
  :: else -> assert(someone_dropped || someone_aborted)
  fi;
  my.phase = ended;
  my.abort_task = false; my.discarding = false; my.failed = false; my.got_end = false; my.got_end_seen = false
}

/* The packet takes at most `room` messages. The end-of-stream goes in too, if `end_fits` and no message is left. */
inline post_packet(me, room, end_fits) {
  has_frames = CAN_SEND_FRAMES;
  messages = (has_frames -> (my.backlog < room -> my.backlog : room) : 0);
  my.backlog = my.backlog - messages;
  has_end = has_frames && my.own_end == queued && my.backlog == 0 && (end_fits || messages == 0);
  has_end_seen = (my.own_end_seen == queued -> ANSWER : 0);
  granted = (WITHHOLDS -> 0 : my.owed);
  posted[me] ! messages, has_end, has_end_seen, granted;
  my.credits = my.credits - has_frames;
  my.owed = my.owed - granted;
  my.own_end = (has_end -> sent : my.own_end);
  my.own_end_seen = (has_end_seen -> sent : my.own_end_seen)
}

inline abort(me) {
  someone_aborted = true;
  my.accepts = false;
  my.abort_task = true
}

/* If `handler_aborts`, the handler of the packet's first message aborts, and the other messages are dropped. */
inline take_packet(me, handler_aborts) {
  arrived[me] ? messages, has_end, has_end_seen, granted;
  if
  :: my.discarding
  :: else ->
    my.got_end_seen = my.got_end_seen || has_end_seen == END_SEEN;
    my.got_dropped = my.got_dropped || has_end_seen == DROPPED;
    if
    :: handler_aborts && messages > 0 ->
      my.delivered++;
      abort(me);
#ifndef LATE_ABORT_ERROR
      my.failed = true;
#endif
      my.discarding = true
    :: my.abandoned && messages > 0 -> my.dropped = true; someone_dropped = true; my.wants_to_send = true
    :: else -> my.delivered = my.delivered + messages
    fi;
    my.got_end = my.got_end || has_end;
    if
    :: my.phase == live ->
      my.credits = my.credits + granted;
      my.owed = my.owed + (messages > 0 || has_end);
      if
      :: has_end && !my.discarding -> my.own_end_seen = queued; begin_close(me)
      :: else
      fi;
      my.wants_to_send = my.wants_to_send || has_end_seen || HAS_PACKET
    :: else
    fi
  fi
}

#define IS_SENDING (my.phase == live && my.wants_to_send)
#define END_IS_DUE (my.own_end == not_yet && MAY_END)

inline poller_step(me) {
  if
  /* The poller runs a task. Tasks from different threads may come in any order. */
  :: d_step { my.on_their_way > 0 -> my.on_their_way--; my.backlog++; my.wants_to_send = true }
  :: d_step { my.close_task -> my.close_task = false; begin_close(me) }
  :: d_step { my.abort_task -> my.abort_task = false; my.failed = true; my.discarding = true; shut_down(me) }

  /* The poller sends what it can, and then looks whether the close is complete. */
  :: d_step { IS_SENDING && END_IS_DUE -> my.own_end = queued }
  :: d_step { IS_SENDING && !END_IS_DUE && HAS_PACKET -> post_packet(me, 1, false) }
  :: d_step { IS_SENDING && !END_IS_DUE && HAS_PACKET -> post_packet(me, 255, true) }
  :: d_step {
      IS_SENDING && !END_IS_DUE && !HAS_PACKET ->
      my.wants_to_send = false;
      if
      :: my.closing && IS_GRACEFUL && !my.dropped && END_SEEN_IS_OUT -> shut_down(me)
      :: my.dropped && (my.got_end_seen || my.got_dropped) -> shut_down(me)
      :: else
      fi
    }

  /* The poller takes a completion. */
  :: d_step { my.phase != ended && len(arrived[me]) > 0 -> take_packet(me, false) }
#ifdef ABORT_IN_HANDLER
  :: d_step { my.phase != ended && len(arrived[me]) > 0 -> take_packet(me, true) }
#endif
  :: d_step { my.own_end_seen == acknowledged -> my.own_end_seen = confirmed; my.wants_to_send = true }
  :: d_step { my.phase == flushing && len(arrived[me]) == 0 -> finish(me) }

  /* The poller learns that the peer has hung up. */
#ifdef NO_FLUSH
  :: d_step { my.phase == live && side[peer].phase == ended -> shut_down(me); finish(me) }
#else
  :: d_step { my.phase == live && side[peer].phase == ended -> shut_down(me) }
#endif

  /* The device carries a packet to the peer. */
  :: d_step {
      len(posted[me]) > 0 && side[peer].phase == live ->
      posted[me] ? messages, has_end, has_end_seen, granted;
      arrived[peer] ! messages, has_end, has_end_seen, granted;
      my.own_end_seen = (has_end_seen && my.phase == live -> acknowledged : my.own_end_seen)
    }
  fi
}

/* These things may happen, but nothing may depend on them. */
inline optional_step(me, most_messages) {
  if
  :: d_step { my.accepts && my.accepted < most_messages -> my.accepted++; my.on_their_way++ }
  :: d_step { my.accepts -> my.accepts = false; my.close_task = true }
  :: d_step { my.phase != ended && !my.failed -> abort(me) }
#ifdef ABANDON
  :: d_step { my.accepts -> my.accepts = false; my.close_task = true; my.abandoned = true }
#endif

  /* A side that has shut down loses the packets that it has posted. */
  :: d_step {
      my.phase != live && len(posted[me]) > 0 ->
      do
      :: posted[me] ? _, _, _, _
      :: empty(posted[me]) -> break
      od;
      skip
    }
  /* The link fails before the hang-up comes, because the peer has shut down and acknowledges nothing more. */
  :: d_step { my.phase == live && side[peer].phase != live -> shut_down(me) }
  fi
}

#define IS_UNTOUCHED (side[0].accepts && side[1].accepts)
#define PUSHES_BACK(s) (side[s].paused && side[s].accepts && !someone_aborted)
#define BOTH_ENDED (side[0].phase == ended && side[1].phase == ended)

/* One process takes the steps of both sides, so that its `else` is taken exactly when neither side can move. */
proctype Pollers() {
  do
  :: poller_step(0)
  :: poller_step(1)
  :: atomic { else -> assert(BOTH_ENDED || IS_UNTOUCHED || PUSHES_BACK(0) || PUSHES_BACK(1)) }
  od
}

proctype Environment() {
end:
  do
  :: optional_step(0, MESSAGES_0)
  :: optional_step(1, MESSAGES_1)
  od
}

init {
  atomic {
    if :: side[0].paused = true :: true fi;
    if :: side[1].paused = true :: true fi;
    run Pollers();
    run Environment()
  }
}
