// RUN: tilec opt %s -p expand-functions | filecheck %s

// `exp` is the hardware's on f32, and a series on f64. Two equal expansions become one.
// CHECK-LABEL: func.func @f(
// CHECK:       tile.map exp2({{.*}}) : !tile.tile<f32[8]>
// CHECK:       %[[S:.*]] = tile.map div({{.*}}) {smooth} : !tile.tile<f32[8]>
// CHECK-NEXT:  tile.map add(%[[S]], %[[S]])
// CHECK-NOT:   tile.map exp(
// CHECK:       tile.map fma({{.*}}) : !tile.tile<f64[8]>
// CHECK-NOT:   tile.map exp(
func.func @f(%x: !tile.tensor<f32[8]>, %y: !tile.tensor<f64[8]>) attributes {names = ["x", "y"]} {
  tile.stage label="f" {
    %c0 = tile.constant value="0" : i64
    %c1 = tile.constant value="1" : i64
    %fill = tile.constant value="0.0" : f32
    %0 = tile.load %x, %fill starts(%c0) steps(%c1) axes=[0] : !tile.tile<f32[8]>
    %1 = tile.map sigmoid(%0) : !tile.tile<f32[8]>
    %2 = tile.map sigmoid(%0) : !tile.tile<f32[8]>
    %3 = tile.map add(%1, %2) : !tile.tile<f32[8]>
    %4 = tile.map cast(%3) : !tile.tile<f64[8]>
    %5 = tile.map exp(%4) : !tile.tile<f64[8]>
    tile.store %y, %5 starts(%c0) steps(%c1) axes=[0]
  }
  func.return
}
