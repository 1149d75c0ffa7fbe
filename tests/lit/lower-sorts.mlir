// RUN: tilec opt %s -p lower-sorts | filecheck %s

// Two warps: only the widest step goes through shared memory. The keys have no positions beside them.
// CHECK-LABEL: func.func @values(
// CHECK:       [[KEYS:%\w+]] = sm.renumber {{.*}} : !tile.tile<u32[128], "r2 t64:1">
// CHECK-NEXT:  sm.compare_exchange words([[KEYS]]) axis=0 flips=[1, 3, 1, 7, 2, 1, 15, 4, 2, 1, 31, 8, 4, 2, 1, 63, 16, 8, 4, 2, 1]
// CHECK:       sm.to_shared
// CHECK:       sm.compare_exchange words(%{{\w+}}) axis=0 flips=[32, 16, 8, 4, 2, 1]
// CHECK-NOT:   tile.sort
func.func @values(%x: !tile.tensor<u32[128] unit 0 align 16>) attributes {names = ["x"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero = tile.constant value="0" : ui32
  tile.stage label="values" warps=2 {
    %row = tile.load %x, %zero starts(%c0) steps(%c1) axes=[0] : !tile.tile<u32[128], "t64:1 r2">
    %values, %at = tile.sort %row axis=0 descending=0 : !tile.tile<u32[128], "t64:1 r2">, !tile.tile<i64[128], "t64:1 r2">
    tile.store %x, %values starts(%c0) steps(%c1) axes=[0]
  }
  func.return
}

// A narrow key and its position share a word.
// CHECK-LABEL: func.func @narrow(
// CHECK:       tile.map shl
// CHECK:       sm.compare_exchange words(%{{\w+}}) axis=0
// CHECK-NOT:   sm.to_shared
func.func @narrow(%x: !tile.tensor<u8[32] unit 0 align 16>, %y: !tile.tensor<i64[32] unit 0 align 16>) attributes {names = ["x", "y"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero = tile.constant value="0" : ui8
  tile.stage label="narrow" warps=1 {
    %row = tile.load %x, %zero starts(%c0) steps(%c1) axes=[0] : !tile.tile<u8[32], "t32:1">
    %values, %at = tile.sort %row axis=0 descending=0 : !tile.tile<u8[32], "t32:1">, !tile.tile<i64[32], "t32:1">
    tile.store %y, %at starts(%c0) steps(%c1) axes=[0]
  }
  func.return
}
