// RUN: tilec opt %s -p bundle-blocks | filecheck %s

// Four producers are a warpgroup, and so can trade registers.
// CHECK-LABEL: func.func @four(
// CHECK:       warps=4 resident=1 split_k=8 bundle=4 shared_bytes=229376
// CHECK-NEXT:  sm.role kind="producer" threads=32 registers=32
// CHECK-NOT:   sm.exit_unless
// CHECK:       sm.role kind="consumer" threads=128 registers=112
func.func @four() attributes {names = [], target = "sm_90a"} {
  %blocks = tile.constant value="512" : i64
  tile.stage blocks(%blocks) label="four" warps=4 resident=4 split_k=8 bundled=unit shared_bytes=50000 {
    sm.role kind="producer" threads=32 {
      sm.await_launch
    }
    sm.role kind="consumer" threads=128 {
      sm.barrier
    }
  }
  func.return
}

// -----

// Seven tiles leave the third cluster four members to spare.
// CHECK-LABEL: func.func @spare(
// CHECK:       resident=1 split_k=2 bundle=3 shared_bytes=230400
// CHECK-NEXT:  sm.role kind="producer" threads=32 {
// CHECK:       sm.exit_unless
// CHECK:       sm.role kind="consumer" threads=128 {
// CHECK:       sm.exit_unless
// CHECK-NEXT:  sm.barrier
func.func @spare() attributes {names = [], target = "sm_90a"} {
  %blocks = tile.constant value="14" : i64
  tile.stage blocks(%blocks) label="spare" warps=4 resident=3 split_k=2 bundled=unit shared_bytes=50000 {
    sm.role kind="producer" threads=32 {
      sm.await_launch
    }
    sm.role kind="consumer" threads=128 {
      sm.barrier
    }
  }
  func.return
}

// -----

// Two bundles of three would cut a tile of four blocks.
// CHECK-LABEL: func.func @uneven(
// CHECK:       resident=3 split_k=4 shared_bytes=50000
func.func @uneven() attributes {names = [], target = "sm_90a"} {
  %blocks = tile.constant value="16" : i64
  tile.stage blocks(%blocks) label="uneven" warps=4 resident=3 split_k=4 bundled=unit shared_bytes=50000 {
    sm.role kind="producer" threads=32 {
      sm.await_launch
    }
    sm.role kind="consumer" threads=128 {
      sm.barrier
    }
  }
  func.return
}

// -----

// CHECK-LABEL: func.func @no_producer(
// CHECK:       resident=2 split_k=2 shared_bytes=50000
func.func @no_producer() attributes {names = [], target = "sm_90a"} {
  %blocks = tile.constant value="16" : i64
  tile.stage blocks(%blocks) label="no_producer" warps=4 resident=2 split_k=2 bundled=unit shared_bytes=50000 {
    sm.barrier
  }
  func.return
}
