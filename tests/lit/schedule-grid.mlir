// RUN: tilec opt %s -p schedule-grid | filecheck %s

// The host counts the blocks, and the axes become one loop.
// CHECK-LABEL: func.func @flat(
// CHECK:       tile.stage blocks
// CHECK-NOT:   tile.grid
// CHECK:       scf.for
// CHECK:       tile.map urem
// CHECK-NOT:   scf.for
func.func @flat(%y: !tile.tensor<i64["M", "N"] unit 1 align 16 mappable>, %M: i64, %N: i64) attributes {names = ["y", "M", "N"], target = "sm_90a"} {
  %c1 = tile.constant value="1" : i64
  %M_1 = tile.assume %M low=1 high=268435456 divisor=1 : i64
  %N_1 = tile.assume %N low=1 high=268435456 divisor=16 : i64
  tile.stage label="flat" warps=1 {
    tile.grid %M_1 {
    ^bb0(%i: i64):
      tile.grid %N_1 {
      ^bb0(%j: i64):
        %0 = tile.map sub(%i, %j) : i64
        tile.store %y, %0 starts(%i, %j) steps(%c1, %c1) axes=[-1, -1] inside=[0, 1]
      }
    }
  }
  func.return
}

// -----

// The lengths are data: the blocks stay resident, and each carries its cursor through the outer axis.
// CHECK-LABEL: func.func @ragged(
// CHECK:       sm.query what="multiprocessors"
// CHECK:       %[[BLOCK:.*]] = sm.query what="block"
// CHECK:       scf.for {{.*}} iter_args(%{{.*}} = %[[BLOCK]])
// CHECK:       tile.load %starts
// CHECK:       scf.for
// CHECK:       tile.store
func.func @ragged(%starts: !tile.tensor<i32["E + 1"] unit 0 align 16 mappable>, %y: !tile.tensor<i64["N"] unit 0 align 16 mappable>, %E: i64, %N: i64) attributes {names = ["starts", "y", "E", "N"], target = "sm_90a"} {
  %c1 = tile.constant value="1" : i64
  %zero_i32 = tile.constant value="0" : i32
  %c0 = tile.constant value="0" : i64
  %c4096 = tile.constant value="4096" : i64
  %E_1 = tile.assume %E low=1 high=268435456 divisor=16 : i64
  %N_1 = tile.assume %N low=1 high=268435456 divisor=16 : i64
  tile.stage label="ragged" warps=4 {
    tile.grid %E_1 {
    ^bb0(%e: i64):
      %starts_item = tile.load %starts, %zero_i32 starts(%e) steps(%c1) axes=[-1] : i32
      %0 = tile.map add(%e, %c1) : i64
      %starts_item_1 = tile.load %starts, %zero_i32 starts(%0) steps(%c1) axes=[-1] : i32
      %1 = tile.map cast(%starts_item) : i64
      %2 = tile.map cast(%starts_item_1) : i64
      %3 = tile.map sub(%2, %1) : i64
      %4 = tile.map max(%3, %c0) : i64
      %5 = tile.map cdiv(%4, %c4096) : i64
      tile.grid %5 {
      ^bb0(%n: i64):
        %6 = tile.map mul(%n, %c4096) : i64
        %7 = tile.map add(%1, %6) : i64
        %n_start = tile.assume %7 low=-2147483648 high=2147483647 divisor=1 : i64
        %8 = tile.map add(%n_start, %c4096) : i64
        %n_stop = tile.map min(%8, %2) : i64
        %9 = tile.map sub(%n_stop, %n_start) : i64
        %n_length = tile.assume %9 low=1 high=4096 divisor=1 : i64
        %10 = tile.map broadcast(%e) : !tile.tile<i64[4096]>
        tile.store %y, %10 starts(%n_start) steps(%c1) lengths(%n_length) axes=[0]
      }
    }
  }
  func.return
}

// -----

// A cluster walks the grid as one block would. Each of its blocks then takes the row of its rank, if there is one.
// CHECK-LABEL: func.func @clustered(
// CHECK:       tile.map cdiv
// CHECK:       %[[RANK:.*]] = sm.query what="rank"
// CHECK:       scf.for
// CHECK:       %[[ROW:.*]] = tile.map add(%{{.*}}, %[[RANK]])
// CHECK:       %[[THERE:.*]] = tile.map lt(%[[ROW]], %M_1)
// CHECK-NEXT:  scf.if %[[THERE]]
// CHECK-NEXT:  tile.store
// CHECK:       {has_tile}
func.func @clustered(%y: !tile.tensor<i64["M"] unit 0 align 16 mappable>, %M: i64) attributes {names = ["y", "M"], target = "sm_90a"} {
  %c1 = tile.constant value="1" : i64
  %M_1 = tile.assume %M low=1 high=268435456 divisor=1 : i64
  tile.stage label="clustered" warps=4 resident=1 multicast=2 {
    tile.grid %M_1 clustered=unit {
    ^bb0(%i: i64):
      tile.store %y, %i starts(%i) steps(%c1) axes=[-1] inside=[0]
    }
  }
  func.return
}

// -----

// The phase sets the trips of the main loop, so it moves slowest, and each block meets both.
// CHECK-LABEL: func.func @phases(
// CHECK:       scf.for %[[TILE:[^ ]*]] =
// CHECK:       %i = tile.map urem(%[[TILE]],
// CHECK:       %[[REST:.*]] = tile.map udiv(%[[TILE]],
// CHECK:       %phase = tile.map min(%[[REST]],
func.func @phases(%y: !tile.tensor<f32[64, 64] unit 1 align 16 mappable>) attributes {names = ["y"], target = "sm_90a"} {
  %c1 = tile.constant value="1" : i64
  %c2 = tile.constant value="2" : i64
  %c64 = tile.constant value="64" : i64
  %rows = tile.constant value="1000" : i64
  tile.stage label="phases" warps=4 resident=1 {
    tile.grid %rows {
    ^bb0(%i: i64):
      tile.grid %c2 {
      ^bb0(%phase: i64):
        %ones = tile.constant value="1.0" : !tile.tile<bf16[64, 64]>
        %zeros = tile.constant value="0.0" : !tile.tile<f32[64, 64]>
        %sum = scf.for %tap = %phase to %c2 step %c1 iter_args(%acc = %zeros) -> (!tile.tile<f32[64, 64]>) : i64 {
          %new = tile.dot %ones, %ones addend(%acc) unit="wgmma" : !tile.tile<f32[64, 64]>
          scf.yield %new : !tile.tile<f32[64, 64]>
        }
        tile.store %y, %sum starts(%i, %phase) steps(%c1, %c1) lengths(%c64, %c64) axes=[0, 1]
      }
    }
  }
  func.return
}

// -----

// A queued grid has a block for each iteration and no loop. A few waves are sorted at a time.
// CHECK-LABEL: func.func @queued(
// CHECK:       sm.query what="multiprocessors"
// CHECK:       tile.stage blocks
// CHECK-NOT:   scf.for
// CHECK:       tile.map urem
// CHECK-NOT:   scf.for
// CHECK:       tile.store
func.func @queued(%y: !tile.tensor<i64["M", "N"] unit 1 align 16 mappable>, %M: i64, %N: i64) attributes {names = ["y", "M", "N"], target = "sm_90a"} {
  %c1 = tile.constant value="1" : i64
  %M_1 = tile.assume %M low=1 high=1024 divisor=1 : i64
  %N_1 = tile.assume %N low=1 high=1024 divisor=1 : i64
  tile.stage label="queued" warps=1 resident=1 {
    tile.grid %M_1 {
    ^bb0(%i: i64):
      tile.grid %N_1 queued=-1 {
      ^bb0(%j: i64):
        %0 = tile.map sub(%i, %j) : i64
        tile.store %y, %0 starts(%i, %j) steps(%c1, %c1) axes=[-1, -1] inside=[0, 1]
      }
    }
  }
  func.return
}
