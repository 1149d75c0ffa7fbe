// RUN: tilec opt %s -p unroll-substitutions | filecheck %s

// The first loop picks one of a thread's 16 rows. In the second, each thread has one row.
// CHECK-LABEL: func.func @rows(
// CHECK:       scf.yield
// CHECK-NEXT:  } {unrolled}
// CHECK-NOT:   unrolled
func.func @rows() attributes {names = [], target = "sm_90a"} {
  %one = tile.constant value="1" : i64
  %1 = tile.constant value="1" : i32
  %16 = tile.constant value="16" : i32
  tile.stage blocks(%one) label="rows" warps=1 {
    %a = tile.constant value="0" : !tile.tile<i32[16], "r16">
    %b = scf.for %r = %1 to %16 step %1 iter_args(%t = %a) -> (!tile.tile<i32[16], "r16">) : i32 {
      %rows = tile.iota axis=0 : !tile.tile<i32[16], "r16">
      %is = tile.map eq(%rows, %r) : !tile.tile<bool[16], "r16">
      %new = tile.map select(%is, %r, %t) : !tile.tile<i32[16], "r16">
      scf.yield %new : !tile.tile<i32[16], "r16">
    }
    %c = tile.constant value="0" : !tile.tile<i32[16], "t16:1">
    %d = scf.for %s = %1 to %16 step %1 iter_args(%u = %c) -> (!tile.tile<i32[16], "t16:1">) : i32 {
      %lanes = tile.iota axis=0 : !tile.tile<i32[16], "t16:1">
      %is = tile.map eq(%lanes, %s) : !tile.tile<bool[16], "t16:1">
      %new = tile.map select(%is, %s, %u) : !tile.tile<i32[16], "t16:1">
      scf.yield %new : !tile.tile<i32[16], "t16:1">
    }
  }
  func.return
}
