// RUN: not tilec opt %s 2>&1 | filecheck %s

// CHECK: error: tile.window: each tap needs its offsets
func.func @offsets(%x: !tile.tensor<f32[64] unit 0 align 16>) attributes {names = ["x"]} {
  %c0 = tile.constant value="0" : i64
  %zero = tile.constant value="0.0" : f32
  tile.stage label="offsets" warps=1 {
    %a, %b = tile.window %x, %zero starts(%c0) limits(%c0) axes=[0] steps=[1] offsets=[0] vector=4 : !tile.tile<f32[32]>, !tile.tile<f32[32]>
  }
  func.return
}
// -----
// CHECK: error: tile.window: `pitch` needs `wide`
func.func @pitch(%x: !tile.tensor<f32[64] unit 0 align 16>) attributes {names = ["x"]} {
  %c0 = tile.constant value="0" : i64
  %zero = tile.constant value="0.0" : f32
  tile.stage label="pitch" warps=1 {
    %a, %b = tile.window %x, %zero starts(%c0) limits(%c0) axes=[0] steps=[1] offsets=[0, 1] pitch=3 vector=4 : !tile.tile<f32[32]>, !tile.tile<f32[32]>
  }
  func.return
}
// -----
// CHECK: error: tile.store: a patch's sides are powers of 2
func.func @patch(%x: !tile.tensor<f32[64] unit 0 align 16>) attributes {names = ["x"]} {
  %c0 = tile.constant value="0" : i64
  %zero = tile.constant value="0.0" : f32
  tile.stage label="patch" warps=1 {
    %a = tile.constant value="0.0" : !tile.tile<f32[32]>
    tile.store %x, %a starts(%c0) steps(%c0) patch=[3] axes=[0]
  }
  func.return
}
