// RUN: not tilec opt %s 2>&1 | filecheck %s

// CHECK: error: tile.load: `skewed` and `body` go together
func.func @no_body(%x: !tile.tensor<bf16[64]>) attributes {names = ["x"]} {
  %c0 = tile.constant value="0" : i64
  %zero = tile.constant value="0.0" : bf16
  tile.stage label="no_body" warps=1 {
    %0 = tile.load %x, %zero starts(%c0) steps(%c0) axes=[0] skewed=8 : !tile.tile<bf16[64]>
  }
  func.return
}
// -----
// CHECK: error: tile.load: `body` must be whole runs
func.func @ragged_body(%x: !tile.tensor<bf16[64]>) attributes {names = ["x"]} {
  %c0 = tile.constant value="0" : i64
  %zero = tile.constant value="0.0" : bf16
  tile.stage label="ragged_body" warps=1 {
    %0 = tile.load %x, %zero starts(%c0) steps(%c0) axes=[0] skewed=8 body=36 : !tile.tile<bf16[64]>
  }
  func.return
}
