// RUN: tilec opt %s -p interleave-stores | filecheck %s

// A thread's 16 pixels go as 48 bytes, if the strides allow. Two channels of three stay apart.
// CHECK-LABEL:   func.func @grey(
// CHECK:         sm.stride %y
// CHECK:         scf.if
// CHECK:         %[[BYTES:.*]] = tile.reshape {{.*}} : !tile.tile<u8[6144], "r48 t128:1">
// CHECK:         tile.store %y, %[[BYTES]] {{.*}} axes=[-1, 0] vector=16
// CHECK:         } else {
// CHECK-COUNT-3: tile.store %y, %v
// CHECK-NOT:     scf.if
// CHECK-COUNT-2: tile.store %z, %v
func.func @grey(%x: !tile.tensor<u8[2048] unit 0 align 16>, %y: !tile.tensor<u8[2048, 3] unit 1>, %z: !tile.tensor<u8[2048, 3] unit 1>) attributes {names = ["x", "y", "z"], target = "sm_90a"} {
  %0 = tile.constant value="0" : i64
  %1 = tile.constant value="1" : i64
  %2 = tile.constant value="2" : i64
  %n = tile.constant value="2048" : i64
  %fill = tile.constant value="0" : ui8
  tile.stage blocks(%1) label="grey" warps=4 {
    %v = tile.load %x, %fill starts(%0) steps(%1) lengths(%n) axes=[0] vector=16 : !tile.tile<u8[2048], "r16 t128:1">
    tile.store %y, %v starts(%0, %0) steps(%1, %1) lengths(%n) axes=[0, -1]
    tile.store %y, %v starts(%0, %1) steps(%1, %1) lengths(%n) axes=[0, -1]
    tile.store %y, %v starts(%0, %2) steps(%1, %1) lengths(%n) axes=[0, -1]
    tile.store %z, %v starts(%0, %0) steps(%1, %1) lengths(%n) axes=[0, -1]
    tile.store %z, %v starts(%0, %2) steps(%1, %1) lengths(%n) axes=[0, -1]
  }
  func.return
}
