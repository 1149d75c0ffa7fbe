// RUN: not tilec opt %s 2>&1 | filecheck %s

// CHECK: error: sm.compare_exchange: a pair spans two warps
func.func @wrong() attributes {names = []} {
  tile.stage label="wrong" warps=2 {
    %x = tile.constant value="0" : !tile.tile<u32[64], "t64:1">
    %y = sm.compare_exchange words(%x) axis=0 flips=[32] : !tile.tile<u32[64], "t64:1">
  }
  func.return
}
// -----
// CHECK: error: sm.compare_exchange: a thread's positions must be one run
func.func @wrong() attributes {names = []} {
  tile.stage label="wrong" warps=2 {
    %x = tile.constant value="0" : !tile.tile<u32[64], "t32:1 r2">
    %y = sm.compare_exchange words(%x) axis=0 flips=[1] : !tile.tile<u32[64], "t32:1 r2">
  }
  func.return
}
// -----
// CHECK: error: sm.renumber: an element would leave its thread
func.func @wrong() attributes {names = []} {
  tile.stage label="wrong" warps=2 {
    %x = tile.constant value="0" : !tile.tile<u32[64], "t64:1">
    %y = sm.renumber %x : !tile.tile<u32[64], "r2 t32:1">
  }
  func.return
}
// -----
// CHECK: error: tile.tally: it takes 2ⁱ rows of 2ʲ digits, at least 32
func.func @wrong() attributes {names = []} {
  tile.stage label="wrong" warps=2 {
    %x = tile.constant value="0" : !tile.tile<i32[2, 16]>
    %y, %z = tile.tally %x : !tile.tile<i32[2, 256]>, !tile.tile<i32[2, 16]>
  }
  func.return
}
// -----
// CHECK: error: tile.permute: it takes and gives vectors of one length
func.func @wrong() attributes {names = []} {
  tile.stage label="wrong" warps=2 {
    %x = tile.constant value="0" : !tile.tile<i32[2, 16]>
    %y = tile.permute %x, %x : !tile.tile<i32[2, 16]>
  }
  func.return
}
// -----
// CHECK: error: sm.warp_tally: each row must fill one warp
func.func @wrong() attributes {names = []} {
  tile.stage label="wrong" warps=2 {
    %x = tile.constant value="0" : !tile.tile<i32[1, 64], "-, t64:1">
    %c = sm.counters : !sm.shared<i32[2, 256]>
    %y, %z = sm.warp_tally %x, %c : !tile.tile<i32[1, 256], "-, r8 t32:1">, !tile.tile<i32[1, 64], "-, t64:1">
  }
  func.return
}
