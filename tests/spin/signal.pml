/* The protocol of sync="signal": csrc/scatter/signal.cuh, Reduction::run in reduce.cuh, and
 * ClaimingScheduler in scheduler.cuh. docs/protocol.md says what is left out, and why.
 *
 * The product has two tiles of one cell each, so one of the three ranks has an empty shard.
 * Inbox slots hold the number of the call that wrote them, and 0 once read.
 */

#define RANKS 3
#define CALLS 3
#define CELLS 2
#define EPOCHS 4 /* the calls have epochs 3, 0 and 1 */
#define SIGNATURE EPOCHS /* the bit above the epoch */

/* A rank's grid has one block more than fits its SMs. */
#ifndef TWO_SMS
#define TWO_SMS 0 /* a bit for each rank that runs two blocks at once */
#endif
#ifndef SPARE_WARPS
#define SPARE_WARPS 7 /* a bit for each rank whose blocks have a warp that only sums */
#endif
#ifndef SHARDS_MOVE
#define SHARDS_MOVE 0 /* each call has another empty shard */
#endif
#ifndef TIMEOUTS
#define TIMEOUTS 0 /* a bit for each rank whose waits may run out at any time */
#endif

/* Faults, each of which must break a property. */
#define NONE 0
#define SIGNAL_BEFORE_STORE_LANDS 1
#define EPOCH_NOT_ADVANCED 2
#define EMPTY_SHARD_SKIPS_GREETINGS 3
#define ONE_INBOX_HALF 4
#define FLAGS_NOT_CLEARED 5
#define FIXED_SCHEDULE 6
#define FAILED_RANK_STILL_SENDS 7
#ifndef FAULT
#define FAULT NONE
#endif

#define SMS(r) (1 + (TWO_SMS >> r & 1))
#define BLOCKS(r) (SMS(r) + 1)
#define WARPS(r) (1 + (SPARE_WARPS >> r & 1)) /* per block; warp 0 is the store warp */
#define ALL_WARPS(r) ((1 << WARPS(r)) - 1)
#define OWNER(r, cell) ((cell + SHARDS_MOVE * gpu[r].call) % RANKS)
#define OWNS_ANY(r) (OWNER(r, 0) == r || OWNER(r, 1) == r)

#define GREETING(half, sender) (half * RANKS + sender)
#define SLOT(half, cell, sender) (((half) * CELLS + cell) * RANKS + sender)
#define INBOX_HALF(half) (FAULT == ONE_INBOX_HALF -> 0 : (half))

typedef Workspace {
  byte epoch = EPOCHS - 1;
  bool failed;
  byte tile_tickets;
  byte cell_tickets;
  bool failing;
  byte greeting[2 * RANKS];
  bit flag[2 * CELLS * RANKS];
  byte inbox[2 * CELLS * RANKS]
}

typedef Gpu {
  byte call; /* from 1 */
  byte started; /* blocks of this call's grid */
  byte block[2]; /* on each SM; kept only for the fixed schedule */
  byte live[2]; /* on each SM, a bit for each warp that has not exited */
  byte in_flight[CELLS] /* 1 + the half that the tile's store goes to */
}

Workspace memory[RANKS];
Gpu gpu[RANKS];

/* The properties, as variables so that Spin's report names the one that broke. */
hidden byte inbox_slot_is_free, read_is_fresh, counters_are_reset;
hidden byte i, at, to;

/* ---- The hardware: the stream, the block scheduler and the link. ---- */

inline start_block(sm) {
  gpu[rank].block[sm] = (FAULT == FIXED_SCHEDULE -> gpu[rank].started : 0);
  gpu[rank].started++;
  gpu[rank].live[sm] = ALL_WARPS(rank)
}

inline land(cell) {
  to = OWNER(rank, cell);
  at = SLOT(INBOX_HALF(gpu[rank].in_flight[cell] - 1), cell, rank);
  inbox_slot_is_free = memory[to].inbox[at] == 0;
  assert(inbox_slot_is_free);
  memory[to].inbox[at] = gpu[rank].call;
  gpu[rank].in_flight[cell] = 0
}

#define IDLE (!gpu[rank].live[0] && !gpu[rank].live[1] && \
              !gpu[rank].in_flight[0] && !gpu[rank].in_flight[1])

proctype hardware(byte rank) {
  do
  :: d_step { gpu[rank].in_flight[0] -> land(0) }
  :: d_step { gpu[rank].in_flight[1] -> land(1) }
  :: d_step {
       IDLE && gpu[rank].call < CALLS ->
       counters_are_reset = !memory[rank].tile_tickets && !memory[rank].cell_tickets;
       assert(counters_are_reset);
       gpu[rank].call++;
       gpu[rank].started = 0;
       for (i : 0 .. SMS(rank) - 1) { start_block(i) }
       skip
     }
  :: IDLE && gpu[rank].call == CALLS -> break
  od
}

/* ---- The kernel. ---- */

#define HALF (epoch % 2)
#define SILENT (cut_off && FAULT != FAILED_RANK_STILL_SENDS)
#define GREETED_BY(peer) (memory[rank].greeting[GREETING(HALF, peer)] == SIGNATURE + epoch)
#define FLAG(sender) memory[rank].flag[SLOT(HALF, cell, sender)]
#define MAY_GIVE_UP (TIMEOUTS && (TIMEOUTS >> rank & 1 || timeout)) /* the others, once stuck */
#define MUST_AWAIT_GREETINGS \
  (!greeted && sound && (FAULT != EMPTY_SHARD_SKIPS_GREETINGS || OWNS_ANY(rank)))

/* Claims a tile, and starts its store. */
inline next_tile() {
  if
  :: FAULT == FIXED_SCHEDULE ->
     cell = gpu[rank].block[sm];
     gpu[rank].block[sm] = cell + BLOCKS(rank)
  :: else ->
     cell = memory[rank].tile_tickets;
     memory[rank].tile_tickets = (cell == CELLS + BLOCKS(rank) - 1 -> 0 : cell + 1)
  fi;
  if
  :: cell < CELLS && !SILENT -> gpu[rank].in_flight[cell] = 1 + HALF
  :: else
  fi
}

inline signal() {
  if
  :: !SILENT -> memory[OWNER(rank, cell)].flag[SLOT(HALF, cell, rank)] = 1
  :: else
  fi
}

inline draw_ticket() {
  ticket = memory[rank].cell_tickets;
  memory[rank].cell_tickets++;
  drew_failing = memory[rank].failing;
  if
  :: ticket == 0 && !cut_off ->
     for (i : 0 .. RANKS - 1) { memory[i].greeting[GREETING(HALF, rank)] = SIGNATURE + epoch }
     skip
  :: else
  fi
}

inline give_up() {
  memory[rank].failing = true;
  sound = false
}

inline clear_flags() {
  for (i : 0 .. RANKS - 1) { FLAG(i) = (FAULT == FLAGS_NOT_CLEARED) }
  skip
}

/* An unsound warp writes NaN, whatever it reads. */
inline sum_cell() {
  for (i : 0 .. RANKS - 1) {
    at = SLOT(INBOX_HALF(HALF), cell, i);
    read_is_fresh = !sound || memory[rank].inbox[at] == gpu[rank].call;
    assert(read_is_fresh);
    memory[rank].inbox[at] = (sound -> 0 : memory[rank].inbox[at])
  }
  skip
}

inline close_if_last() {
  if
  :: ticket == CELLS + BLOCKS(rank) * WARPS(rank) - 1 ->
     memory[rank].cell_tickets = 0;
     memory[rank].failing = false;
     memory[rank].failed = drew_failing || cut_off;
     memory[rank].epoch = (FAULT == EPOCH_NOT_ADVANCED -> epoch : (epoch + 1) % EPOCHS)
  :: else
  fi
}

inline exit_warp() {
  epoch = 0; cut_off = false; cell = 0; ticket = 0; drew_failing = false;
  greeted = false; sound = false;
  gpu[rank].live[sm] = gpu[rank].live[sm] & ~(1 << index);
  if
  :: !gpu[rank].live[sm] && gpu[rank].started < BLOCKS(rank) -> start_block(sm)
  :: else
  fi
}

/* Warp `index` of each block that comes to the SM. An atomic sequence ends where the warp waits,
 * and where it has drawn a ticket and not yet acted on it. */
proctype warp(byte rank, sm, index) {
  byte epoch, cell, ticket;
  bool cut_off, drew_failing, greeted, sound;

end_between_blocks:
  atomic {
    gpu[rank].live[sm] >> index & 1 ->
    epoch = memory[rank].epoch;
    cut_off = memory[rank].failed;
    sound = !cut_off;
    if
    :: index == 0 -> next_tile(); goto send
    :: else -> draw_ticket(); goto reduce
    fi
  }

send:
  if
  :: d_step {
       cell < CELLS && (!gpu[rank].in_flight[cell] || FAULT == SIGNAL_BEFORE_STORE_LANDS) ->
       signal();
       next_tile()
     }
     goto send
  :: d_step { cell >= CELLS -> cell = 0; draw_ticket() }
  fi;

reduce:
  if
  :: d_step { ticket >= CELLS -> close_if_last(); exit_warp() }
     goto end_between_blocks
  :: d_step {
       ticket < CELLS && (drew_failing || !MUST_AWAIT_GREETINGS ||
                          (GREETED_BY(0) && GREETED_BY(1) && GREETED_BY(2))) ->
       sound = sound && !drew_failing;
       greeted = true;
       cell = ticket
     }
  :: d_step {
       MAY_GIVE_UP && ticket < CELLS && !drew_failing && MUST_AWAIT_GREETINGS ->
       give_up();
       greeted = true;
       cell = ticket
     }
  fi;

  /* The next ticket is drawn before the cell is read. */
  if
  :: d_step { OWNER(rank, cell) != rank || !sound -> cell = 0; draw_ticket() }
     goto reduce
  :: d_step {
       OWNER(rank, cell) == rank && sound && FLAG(0) && FLAG(1) && FLAG(2) ->
       clear_flags();
       draw_ticket()
     }
  :: d_step { MAY_GIVE_UP && OWNER(rank, cell) == rank && sound -> give_up(); draw_ticket() }
  fi;
  d_step { sum_cell(); cell = 0 }
  goto reduce
}

init {
  byte rank, sm, index;
  atomic {
    for (rank : 0 .. RANKS - 1) {
      run hardware(rank);
      for (sm : 0 .. SMS(rank) - 1) {
        for (index : 0 .. WARPS(rank) - 1) { run warp(rank, sm, index) }
      }
    }
  }
}
