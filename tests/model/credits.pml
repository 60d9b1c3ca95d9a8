/*
 * Credits, as "Opening" and "Credits" in docs/protocol.md describe them, between two sides that each have a receive
 * queue of the connection's own. The device does not retry on such a queue, so a packet that finds no posted receive
 * breaks the connection. Each side therefore posts one receive for each credit of its window, and some spares for the
 * packets that need no credit.
 *
 * The model checks three things:
 *   Every packet finds a posted receive.
 *   A sender never holds more credits than the receiver's window, and never sends frames beyond that window.
 *   A sender is never left without credit once its receiver has delivered everything. The next message can
 *   therefore always go out, and so every message is delivered.
 *
 * Both sides have messages without end. A packet takes its receive as soon as it is sent, which is the worst case. Any
 * packet with frames may go to the backlog, and stay there for any time, as under overload or during a pause. The
 * keepalive timer may fire at any time. To save states it is not stored: each step chooses anew whether a ping is due.
 *
 * Five spares are enough, and four are not. The five packets are two grants, a ping, a pong and `end seen`. The packet
 * with `open` has been read before a peer can send the frames that provoke a grant.
 *
 * The checker must find no error in the model as it stands, and must find one in each of these broken variants:
 *   EARLY_GRANT         A side grants less than half of its window in a packet with no frames.
 *   MANY_PINGS          A side pings again before the pong has come.
 *   GROW_WITHOUT_POST   The window grows, but no receives are posted for the new credits.
 *   GRANT_EARNS_CREDIT  A packet with no frames earns a credit, although it cost none.
 *   GRANT_NEEDS_CREDIT  A side that has no credit sends no grant.
 *   BACKLOG_FORGETS     The credit of a packet that went to the backlog is never granted.
 */

#ifndef SPARES
#define SPARES 6
#endif
/* The limit of each side's window, which is its rq_size. */
#ifndef CLIENT_LIMIT
#define CLIENT_LIMIT 2
#endif
#ifndef SERVER_LIMIT
#define SERVER_LIMIT 2
#endif
#define FIRST_WINDOW 2

#define CLIENT 0
#define SERVER 1
#define peer (1 - me)
#define MIN(a, b) ((a) < (b) -> (a) : (b))
#define LIMIT (me == CLIENT -> CLIENT_LIMIT : SERVER_LIMIT)

#define PING 1
#define PONG 2
#define OPEN 4
#define END_SEEN 8
#define FRAMES 16 /* This bit is not a flag on the wire. It says that the packet has frames. */

/* The packets that a side has not polled yet. Each has its flags, and the credits that it grants. */
chan unread[2] = [CLIENT_LIMIT + SERVER_LIMIT + SPARES + 1] of { byte, byte };

byte receives[2]; /* The receives that are posted and empty. */
byte credits[2];  /* The packets with frames that a side may send. */
byte window[2];   /* The window that a side gives to its peer. */
byte owed[2];     /* The credits that a side owes. */
byte withheld[2]; /* The credits of a side's backlog, and those that a pause holds back. */
byte raised[2];   /* The flags that wait for a packet. */
bool opened[2], awaits_pong[2];
bool has_grown[2]; /* The window has grown since the last packet that this side sent. */
bool closing[2];   /* The peer's end-of-stream has been delivered. */

#define HALF_IS_OWED (owed[me] > 0 && 2 * owed[me] >= window[me])

#if defined(EARLY_GRANT)
#define GRANT_IS_DUE (owed[me] > 0)
#elif defined(GRANT_NEEDS_CREDIT)
#define GRANT_IS_DUE (HALF_IS_OWED && credits[me] > 0)
#else
#define GRANT_IS_DUE HALF_IS_OWED
#endif

#ifdef MANY_PINGS
#define MAY_PING opened[me]
#else
#define MAY_PING (opened[me] && !awaits_pong[me])
#endif

/* Every packet grants all that is owed. */
inline post(bits) {
  assert(receives[peer] > 0);
  receives[peer]--;
  unread[peer] ! bits, owed[me];
  owed[me] = 0;
  has_grown[me] = false
}

/* An ordinary packet carries every flag that is raised. */
inline send(frames, ping) {
  credits[me] = credits[me] - frames;
  awaits_pong[me] = awaits_pong[me] || ping;
  post(raised[me] | frames * FRAMES | ping * PING);
  raised[me] = 0
}

/* A small message that is posted at once leaves the raised flags for a later packet. */
inline send_small_message() {
  credits[me]--;
  post(FRAMES)
}

inline take_header() {
  unread[me] ? flags, granted;
  receives[me]++; /* The receive is posted again before the packet is looked at. */
  credits[me] = credits[me] + granted;
  assert(credits[me] <= window[peer]);
  raised[me] = raised[me] | (flags & PING -> PONG : 0);
  awaits_pong[me] = awaits_pong[me] && !(flags & PONG);
  if
  :: !opened[me] && (flags & (me == CLIENT -> PONG : OPEN)) ->
    opened[me] = true;
    window[me] = MIN(FIRST_WINDOW, LIMIT);
    owed[me] = window[me];
    has_grown[me] = true;
    raised[me] = raised[me] | (me == CLIENT -> OPEN : 0)
  :: else
  fi;
#ifdef GRANT_EARNS_CREDIT
  owed[me] = owed[me] + (flags & FRAMES -> 0 : 1);
#else
  assert(owed[me] + withheld[me] + (flags & FRAMES -> 1 : 0) <= window[me]);
#endif
  granted = 0
}

/* The window doubles, up to its limit. It grows by less if buffers are short, and not at all beside a backlog. */
inline grow() {
  growth = (HALF_IS_OWED && !has_grown[me] && withheld[me] == 0 -> MIN(window[me], LIMIT - window[me]) : 0);
  do
  :: growth > 0 ->
    growth--;
    window[me]++;
    owed[me]++;
#ifndef GROW_WITHOUT_POST
    receives[me]++;
#endif
    has_grown[me] = true
  :: growth = 0; break
  od
}

/*
 * Any packet with frames may hold the end-of-stream, and later packets then hold operations. The handler of a message
 * in that same packet may reply before `end seen` is raised.
 */
inline maybe_take_end() {
  if
  :: !closing[me] ->
    if
    :: credits[me] > 0 -> send_small_message()
    :: true
    fi;
    closing[me] = true;
    raised[me] = raised[me] | END_SEEN
  :: true
  fi
}

#define IS_IDLE(side) (len(unread[side]) == 0 && raised[side] == 0)

proctype Side(bit me) {
  byte flags, granted, growth;
  do
  :: atomic {
      len(unread[me]) > 0 ->
      d_step { take_header() };
      if
      :: (flags & FRAMES) && withheld[me] == 0 -> flags = 0; owed[me]++; grow(); maybe_take_end()
      :: flags & FRAMES -> withheld[me]++
      :: else
      fi;
      flags = 0
    }
  :: atomic {
      withheld[me] > 0 ->
      withheld[me]--;
#ifndef BACKLOG_FORGETS
      owed[me]++;
#endif
      grow();
      maybe_take_end()
    }

  :: d_step { !closing[me] && owed[me] > 0 -> withheld[me] = withheld[me] + owed[me]; owed[me] = 0 } /* a pause */
  :: d_step { credits[me] > 0 -> send(1, 0) }
  :: d_step { credits[me] > 0 && MAY_PING -> send(1, 1) }
  :: d_step { credits[me] > 0 && !closing[me] -> send_small_message() }
  :: d_step { raised[me] != 0 || GRANT_IS_DUE -> send(0, 0) }
  :: d_step { MAY_PING -> send(0, 1) }

  /* If nothing is on its way and no grant is due, the peer must have credit. It must not need a ping to get any. */
  :: d_step { IS_IDLE(me) && IS_IDLE(peer) && withheld[me] == 0 && !GRANT_IS_DUE -> assert(credits[peer] > 0) }
  od
}

init {
  atomic {
    /* With a limit of 1 the transport posts one receive more than this. The model does without that slack. */
    receives[CLIENT] = MIN(FIRST_WINDOW, CLIENT_LIMIT) + SPARES;
    receives[SERVER] = MIN(FIRST_WINDOW, SERVER_LIMIT) + SPARES;
    raised[CLIENT] = PING;
    awaits_pong[CLIENT] = true;
    run Side(CLIENT);
    run Side(SERVER)
  }
}
