// RUN: not tilec opt %s 2>&1 | filecheck %s

// Warp specialisation: the roles, their threads and their registers.

// CHECK: error: 'prodcuer' is not one of producer, issuer, consumer
func.func @misspelt() attributes {names = []} {
  tile.stage label="misspelt" warps=4 {
    sm.role kind="prodcuer" threads=32 {
    ^bb0:
    }
  }
  func.return
}
// -----
// CHECK: error: tile.stage: warps=3 is no power of 2
func.func @three_warps() attributes {names = []} {
  tile.stage label="three_warps" warps=3 {
    sm.barrier
  }
  func.return
}
// -----
// CHECK: error: tile.stage: a block has from 1 to 32 warps
func.func @too_many_warps() attributes {names = []} {
  tile.stage label="too_many_warps" warps=64 {
    sm.barrier
  }
  func.return
}
// -----
// CHECK: error: sm.role: threads=40 is no whole number of warps
func.func @part_of_a_warp() attributes {names = []} {
  tile.stage label="part_of_a_warp" warps=4 {
    sm.role kind="producer" threads=40 {
    ^bb0:
    }
    sm.role kind="consumer" threads=128 {
    ^bb0:
    }
  }
  func.return
}
// -----
// CHECK: error: sm.role: threads=256, but warps=4
func.func @not_the_stages_warps() attributes {names = []} {
  tile.stage label="not_the_stages_warps" warps=4 {
    sm.role kind="producer" threads=32 {
    ^bb0:
    }
    sm.role kind="consumer" threads=256 {
    ^bb0:
    }
  }
  func.return
}
// -----
// CHECK: error: sm.role: the consumer must be the last role
func.func @no_consumer() attributes {names = []} {
  tile.stage label="no_consumer" warps=4 {
    sm.role kind="producer" threads=32 {
    ^bb0:
    }
  }
  func.return
}
// -----
// CHECK: error: sm.role: the stage has more than one producer
func.func @two_producers() attributes {names = []} {
  tile.stage label="two_producers" warps=4 {
    sm.role kind="producer" threads=32 {
    ^bb0:
    }
    sm.role kind="producer" threads=32 {
    ^bb0:
    }
    sm.role kind="consumer" threads=128 {
    ^bb0:
    }
  }
  func.return
}
// -----
// CHECK: error: sm.role: a role belongs directly in a stage
func.func @nested(%n: i64) attributes {names = ["n"]} {
  tile.stage label="nested" warps=4 {
    scf.for %i = %n to %n step %n : i64 {
      sm.role kind="consumer" threads=128 {
      ^bb0:
      }
    }
  }
  func.return
}
// -----
// CHECK: error: sm.role: registers=999: setmaxnreg takes 24 to 256, in steps of 8
func.func @no_such_count() attributes {names = []} {
  tile.stage label="no_such_count" warps=8 {
    sm.role kind="producer" threads=128 registers=40 {
    ^bb0:
    }
    sm.role kind="consumer" threads=256 registers=999 {
    ^bb0:
    }
  }
  func.return
}
// -----
// CHECK: error: sm.role: the roles need 66560 registers, but there are 65536
func.func @over_the_file() attributes {names = []} {
  tile.stage label="over_the_file" warps=8 {
    sm.role kind="producer" threads=128 registers=40 {
    ^bb0:
    }
    sm.role kind="consumer" threads=256 registers=240 {
    ^bb0:
    }
  }
  func.return
}
// -----
// CHECK: error: sm.role: either every role has `registers`, or none
func.func @one_side_trades() attributes {names = []} {
  tile.stage label="one_side_trades" warps=8 {
    sm.role kind="producer" threads=128 {
    ^bb0:
    }
    sm.role kind="consumer" threads=256 registers=232 {
    ^bb0:
    }
  }
  func.return
}
// -----
// CHECK: error: sm.role: only whole warpgroups trade registers
func.func @a_warp_trades() attributes {names = []} {
  tile.stage label="a_warp_trades" warps=8 {
    sm.role kind="producer" threads=32 registers=40 {
    ^bb0:
    }
    sm.role kind="consumer" threads=256 registers=232 {
    ^bb0:
    }
  }
  func.return
}
// -----
// CHECK: error: sm.role: roles that share a warpgroup must have equal `registers`
func.func @unequal_halves() attributes {names = []} {
  tile.stage label="unequal_halves" warps=8 {
    sm.role kind="producer" threads=64 registers=40 {
    ^bb0:
    }
    sm.role kind="issuer" threads=64 registers=24 {
    ^bb0:
    }
    sm.role kind="consumer" threads=256 registers=232 {
    ^bb0:
    }
  }
  func.return
}
// -----
// CHECK: error: sm.take: it is the consumer's work, but stands in the producer
func.func @producer_takes(%x: !tile.tensor<bf16[64, 64]>, %n: i64) attributes {names = ["x", "n"]} {
  tile.stage label="producer_takes" warps=4 {
    %ring = sm.channel slots=2 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    sm.role kind="producer" threads=32 {
      sm.fetch %ring, %x starts(%n, %n) axes=[0, 1]
      %a = sm.take %ring : !sm.shared<bf16[64, 64] swizzle 128>
      sm.release %ring
    }
    sm.role kind="consumer" threads=128 {
    ^bb0:
    }
  }
  func.return
}
// -----
// CHECK: error: sm.take: it is the issuer's work, but stands in the consumer
func.func @consumer_issues(%x: !tile.tensor<bf16[64, 64]>, %n: i64) attributes {names = ["x", "n"]} {
  tile.stage label="consumer_issues" warps=4 {
    %ring = sm.channel slots=2 least=1 issuer="takes" : !sm.channel<bf16[64, 64] swizzle 128>
    sm.role kind="issuer" threads=32 {
    ^bb0:
    }
    sm.role kind="consumer" threads=128 {
      sm.fetch %ring, %x starts(%n, %n) axes=[0, 1]
      %a = sm.take %ring : !sm.shared<bf16[64, 64] swizzle 128>
      sm.release %ring
    }
  }
  func.return
}
// -----
// CHECK: error: 'tkae' is not one of start, take, pass
func.func @misspelt_turn() attributes {names = []} {
  tile.stage label="misspelt_turn" warps=8 {
    sm.turn action="tkae"
  }
  func.return
}
// -----
// CHECK: error: sm.turn: ping-pong needs a stage of two warpgroups
func.func @one_warpgroup() attributes {names = []} {
  tile.stage label="one_warpgroup" warps=4 {
    sm.turn action="start"
  }
  func.return
}
// -----
// CHECK: error: sm.turn: the turns have not been started
func.func @never_started() attributes {names = []} {
  tile.stage label="never_started" warps=8 {
    sm.turn action="take"
    sm.turn action="pass"
  }
  func.return
}
// -----
// CHECK: error: sm.turn: the turn is not passed on every trip of its loop
func.func @never_passed(%n: i64) attributes {names = ["n"]} {
  tile.stage label="never_passed" warps=8 {
    sm.turn action="start"
    scf.for %i = %n to %n step %n : i64 {
      sm.turn action="take"
    }
  }
  func.return
}
// -----
// CHECK: error: sm.turn: the turn has not been taken
func.func @never_taken() attributes {names = []} {
  tile.stage label="never_taken" warps=8 {
    sm.turn action="start"
    sm.turn action="pass"
  }
  func.return
}
// -----
// CHECK: error: sm.barrier: the other warpgroup is waiting for the turn
func.func @barrier_in_a_turn() attributes {names = []} {
  tile.stage label="barrier_in_a_turn" warps=8 {
    sm.turn action="start"
    sm.turn action="take"
    sm.barrier
    sm.turn action="pass"
  }
  func.return
}
// -----
// CHECK: `group` must be at least 1
func.func @empty_group(%n: i64) attributes {names = ["n"]} {
  tile.stage label="empty_group" {
    tile.grid %n group=0 {
    ^bb0(%i: i64):
    }
  }
  func.return
}
// -----
// CHECK: a size or a padded extent must be at least 1
func.func @no_padding() attributes {names = []} {
  tile.stage label="no_padding" warps=4 padded=#tile.extents<"N" = 0> {
  ^bb0:
  }
  func.return
}
