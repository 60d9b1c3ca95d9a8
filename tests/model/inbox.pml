/*
 * A poller's inbox. One atomic word holds the queue of tasks, the gate that refuses tasks once the poller is stopping,
 * and the flag that says the poller is asleep. Each d_step on those variables stands for one atomic operation on that
 * word. All such operations are sequentially consistent.
 *
 * Two threads each post a task, a third may remove a source, and a fourth may stop the poller. Meanwhile a device adds
 * two completions to the source. The model checks that every accepted task runs, that the poller never sleeps through
 * a task or a completion, and that the source is not destroyed while the poller is using it.
 *
 * The checker must find no error in the model as it stands, and must find one in each of these broken variants:
 *   PLAIN_GATE       A thread checks that the poller is running, and queues its task in a separate step.
 *   PLAIN_SLEEP      The poller checks that the queue is empty, and marks itself asleep in a separate step.
 *   NO_SECOND_LOOK   The poller sleeps straight after arming the source, without polling the source again.
 *   EARLY_REMOVE     A thread destroys the source at once if the poller is stopping, though it has not stopped yet.
 */

/* These variables make up the inbox's word. */
byte tasks;
bool remove_queued, stopping, stopped, asleep;
#define QUEUED (tasks > 0 || remove_queued)

bool doorbell;
byte accepted, ran;

/* These variables describe the source. */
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

/* When no process can take a step, the poller is asleep or has stopped. No work may be left undone at that point. */
active proctype Judge() {
  timeout;
  assert(ran == accepted);
  assert(stopped == stopping);
  assert(destroyed == removed);
  assert(completions == 0 || removed || stopped)
}
