// RUN: not tilec opt %s 2>&1 | filecheck %s

// CHECK: error: sm.slice: a tile of positions cannot cross threads
func.func @across(%n: i64) attributes {names = ["n"]} {
  tile.stage label="across" warps=1 {
    %x = tile.constant value="1.0" : !tile.tile<f32[32], "t32:1">
    %i = tile.iota axis=0 : !tile.tile<i32[32], "t32:1">
    %y = sm.slice %x, %i axis=0 : !tile.tile<f32[32], "t32:1">
  }
  func.return
}
// -----
// CHECK: error: sm.slice: the result has the wrong extents
func.func @too_long(%n: i64) attributes {names = ["n"]} {
  tile.stage label="too_long" warps=1 {
    %x = tile.constant value="1.0" : !tile.tile<f32[4, 32]>
    %y = sm.slice %x, %n axis=0 : !tile.tile<f32[4, 1]>
  }
  func.return
}
// -----
// CHECK: error: tile.temp: a mailbox has a multiple of 128 words
func.func @ragged(%n: i64) attributes {names = ["n"]} {
  %m = tile.temp label="mailbox" mailbox=unit : !tile.tensor<u64["n"]>
  func.return
}
