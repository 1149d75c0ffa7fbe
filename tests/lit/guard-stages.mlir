// RUN: tilec opt %s -p guard-stages | filecheck %s

// Each stage tests the flag itself, after the launch that wrote it. The host keeps nothing of the branch.
// CHECK-LABEL: func.func @choose
// CHECK-NOT:   tile.load
// CHECK:       tile.stage label="quick"
// CHECK-NEXT:  sm.await_launch
// CHECK-NEXT:  %[[WORD:.*]] = tile.load %flag
// CHECK-NEXT:  %[[SAFE:.*]] = tile.map lt(%[[WORD]]
// CHECK-NEXT:  sm.exit_unless %[[SAFE]]
// CHECK-NEXT:  tile.store
// CHECK-NOT:   else
// CHECK:       tile.stage label="slow"
// CHECK:       %[[UNSAFE:.*]] = tile.map not
// CHECK-NEXT:  sm.exit_unless %[[UNSAFE]]
// A branch on a scalar stays the host's.
// CHECK:       scf.if
// CHECK-NEXT:  tile.stage label="asked"
// CHECK-NEXT:  tile.store
func.func @choose(%flag: !tile.tensor<i64[]>, %y: !tile.tensor<i64[]>, %n: i64) attributes {names = ["flag", "y", "n"]} {
  %one = tile.constant value="1" : i64
  %word = tile.load %flag, %one axes=[] : i64
  %safe = tile.map lt(%word, %n) : i1
  scf.if %safe {
    tile.stage label="quick" warps=1 {
      sm.await_launch
      tile.store %y, %one axes=[]
    }
  } else {
    tile.stage label="slow" warps=1 {
      tile.store %y, %n axes=[]
    }
  }
  %asked = tile.map lt(%one, %n) : i1
  scf.if %asked {
    tile.stage label="asked" warps=1 {
      tile.store %y, %n axes=[]
    }
  }
  func.return
}
