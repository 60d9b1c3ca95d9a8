/*
 * The gate and the sleep protocol of runtime/inbox.h and runtime/poller_core.cc. Each d_step is one atomic operation on
 * the inbox's word, which are all sequentially consistent.
 *
 * Two threads post, one removes a source, a device completes and someone may stop. The checker must find no error, and
 * must find one with each of these:
 *   PLAIN_GATE       check that it is running, then enqueue
 *   PLAIN_SLEEP      check that the queue is empty, then mark the poller asleep
 *   NO_SECOND_LOOK   sleep straight after arming
 *   EARLY_REMOVE     take a remove for a no-op as soon as the poller is stopping
 */

/* The word. */
byte tasks;
bool remove_queued, stopping, stopped, asleep;
#define QUEUED (tasks > 0 || remove_queued)

bool doorbell;
byte accepted, ran;

/* The source. */
byte completions;
bool armed, event, removed, destroyed, in_source;

inline ring_if(sleeper) {
  if
  :: sleeper -> doorbell = true
  :: else
  fi
}

active [2] proctype Poster() {
  bool refused, sleeper;
#ifdef PLAIN_GATE
  refused = stopping;
#endif
  d_step {
#ifndef PLAIN_GATE
    refused = stopping;
#endif
    if
    :: refused
    :: else -> tasks++; accepted++; sleeper = asleep; asleep = false
    fi
  }
  ring_if(sleeper)
}

active proctype Remover() {
  bool refused, sleeper;
  if
  :: true
  :: true -> goto done
  fi;
  removed = true;
  d_step {
#ifdef EARLY_REMOVE
    refused = stopping;
#else
    refused = stopped;
#endif
    if
    :: refused
    :: else -> remove_queued = true; sleeper = asleep; asleep = false
    fi
  }
  ring_if(sleeper);
  if
  :: refused -> assert(!in_source); destroyed = true
  :: else
  fi;
done: skip
}

active proctype Stopper() {
  bool sleeper;
  if
  :: d_step { sleeper = asleep && !stopping; stopping = true }; ring_if(sleeper)
  :: true
  fi
}

active [2] proctype Device() {
  d_step { completions++; event = event || armed; armed = false }
}

inline run_tasks() {
  d_step { batch = tasks; tasks = 0; leaving = remove_queued; remove_queued = false }
  ran = ran + batch;
  destroyed = destroyed || leaving
}

inline drain() {
  work = 0;
  if
  :: !removed -> in_source = true; assert(!destroyed); d_step { work = completions; completions = 0 }; in_source = false
  :: else
  fi
}

active proctype Poller() {
  byte batch, work;
  bool leaving, sleeps;
  do
  :: stopping ->
    do
    :: run_tasks();
      d_step { stopped = !QUEUED }
      if
      :: stopped -> goto finished
      :: else
      fi
    od
  :: else ->
    run_tasks();
    drain();
    if
    :: work > 0 || batch > 0
    :: else ->
      armed = true;
#ifndef NO_SECOND_LOOK
      drain();
#endif
#ifdef PLAIN_SLEEP
      sleeps = work == 0 && !QUEUED && !stopping;
      asleep = sleeps;
#else
      d_step { sleeps = work == 0 && !QUEUED && !stopping; asleep = sleeps }
#endif
      if
      :: sleeps ->
end:    doorbell || event;
        asleep = false;
        doorbell = false;
        event = false
      :: else
      fi
    fi
  od;
finished: skip
}

/* When nothing can move any more, the poller is asleep or has stopped, and nothing may be left undone. */
active proctype Judge() {
  timeout;
  assert(ran == accepted);
  assert(stopped == stopping);
  assert(destroyed == removed);
  assert(completions == 0 || removed || stopped)
}
