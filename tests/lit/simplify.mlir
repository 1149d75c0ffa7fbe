// RUN: tilec opt %s -p simplify | filecheck %s

// The invariant load leaves the loop, and the sum moves into the product.
// CHECK-LABEL: func.func @accumulate(
// CHECK:       tile.load %a
// CHECK:       scf.for {{.*}} iter_args(%[[ACC:.*]] =
// CHECK-NOT:   tile.load %a
// CHECK:       tile.dot {{.*}} addend(%[[ACC]])
func.func @accumulate(%a: !tile.tensor<bf16[64, 64]>, %b: !tile.tensor<bf16["B", 64, 64]>, %c: !tile.tensor<f32[64, 64]>, %B: i64) attributes {names = ["a", "b", "c", "B"]} {
  tile.stage label="accumulate" {
    %acc = tile.constant value="0.0" : !tile.tile<f32[64, 64]>
    %c0 = tile.constant value="0" : i64
    %c1 = tile.constant value="1" : i64
    %acc_1 = scf.for %i = %c0 to %B step %c1 iter_args(%acc_2 = %acc) -> (!tile.tile<f32[64, 64]>) : i64 {
      %c0_1 = tile.constant value="0" : i64
      %c1_1 = tile.constant value="1" : i64
      %zero_bf16 = tile.constant value="0.0" : bf16
      %a_tile = tile.load %a, %zero_bf16 starts(%c0_1, %c0_1) steps(%c1_1, %c1_1) axes=[0, 1] : !tile.tile<bf16[64, 64]>
      %b_tile = tile.load %b, %zero_bf16 starts(%i, %c0_1, %c0_1) steps(%c1_1, %c1_1, %c1_1) axes=[-1, 0, 1] : !tile.tile<bf16[64, 64]>
      %0 = tile.dot %a_tile, %b_tile : !tile.tile<f32[64, 64]>
      %acc_3 = tile.map add(%acc_2, %0) : !tile.tile<f32[64, 64]>
      scf.yield %acc_3 : !tile.tile<f32[64, 64]>
    }
    tile.store %c, %acc_1 starts(%c0, %c0) steps(%c1, %c1) axes=[0, 1]
  }
  func.return
}

// -----

// A sum of two products moves in as well, so that it needs no second accumulator.
// CHECK-LABEL: func.func @two_terms(
// CHECK:       scf.for {{.*}} iter_args(%[[ACC:.*]] =
// CHECK:       %[[FIRST:.*]] = tile.dot {{.*}} addend(%[[ACC]])
// CHECK-NEXT:  tile.dot {{.*}} addend(%[[FIRST]])
// CHECK-NEXT:  scf.yield
func.func @two_terms(%a: !tile.tensor<bf16["B", 64, 64]>, %b: !tile.tensor<bf16["B", 64, 64]>, %c: !tile.tensor<f32[64, 64]>, %B: i64) attributes {names = ["a", "b", "c", "B"]} {
  tile.stage label="two_terms" {
    %acc = tile.constant value="0.0" : !tile.tile<f32[64, 64]>
    %c0 = tile.constant value="0" : i64
    %c1 = tile.constant value="1" : i64
    %acc_1 = scf.for %i = %c0 to %B step %c1 iter_args(%acc_2 = %acc) -> (!tile.tile<f32[64, 64]>) : i64 {
      %c1_1 = tile.constant value="1" : i64
      %c0_1 = tile.constant value="0" : i64
      %zero_bf16 = tile.constant value="0.0" : bf16
      %a_tile = tile.load %a, %zero_bf16 starts(%i, %c0_1, %c0_1) steps(%c1_1, %c1_1, %c1_1) axes=[-1, 0, 1] : !tile.tile<bf16[64, 64]>
      %b_tile = tile.load %b, %zero_bf16 starts(%i, %c0_1, %c0_1) steps(%c1_1, %c1_1, %c1_1) axes=[-1, 0, 1] : !tile.tile<bf16[64, 64]>
      %0 = tile.dot %a_tile, %b_tile : !tile.tile<f32[64, 64]>
      %b_tile_1 = tile.load %b, %zero_bf16 starts(%i, %c0_1, %c0_1) steps(%c1_1, %c1_1, %c1_1) axes=[-1, 0, 1] : !tile.tile<bf16[64, 64]>
      %a_tile_1 = tile.load %a, %zero_bf16 starts(%i, %c0_1, %c0_1) steps(%c1_1, %c1_1, %c1_1) axes=[-1, 0, 1] : !tile.tile<bf16[64, 64]>
      %1 = tile.dot %b_tile_1, %a_tile_1 : !tile.tile<f32[64, 64]>
      %2 = tile.map add(%0, %1) : !tile.tile<f32[64, 64]>
      %acc_3 = tile.map add(%acc_2, %2) : !tile.tile<f32[64, 64]>
      scf.yield %acc_3 : !tile.tile<f32[64, 64]>
    }
    tile.store %c, %acc_1 starts(%c0, %c0) steps(%c1, %c1) axes=[0, 1]
  }
  func.return
}

// -----

// A tensor that the stage writes is read again each time round.
// CHECK-LABEL: func.func @rewritten(
// CHECK:       scf.for
// CHECK:       tile.load %x
func.func @rewritten(%x: !tile.tensor<f32[8]>) attributes {names = ["x"]} {
  tile.stage label="rewritten" {
    %c3 = tile.constant value="3" : i64
    %c0 = tile.constant value="0" : i64
    %c1 = tile.constant value="1" : i64
    scf.for %i = %c0 to %c3 step %c1 : i64 {
      %c0_1 = tile.constant value="0" : i64
      %c1_1 = tile.constant value="1" : i64
      %zero_f32 = tile.constant value="0.0" : f32
      %x_tile = tile.load %x, %zero_f32 starts(%c0_1) steps(%c1_1) axes=[0] : !tile.tile<f32[8]>
      %c2_f32 = tile.constant value="2.0" : f32
      %0 = tile.map mul(%x_tile, %c2_f32) : !tile.tile<f32[8]>
      tile.store %x, %0 starts(%c0_1) steps(%c1_1) axes=[0]
    }
  }
  func.return
}

// -----

// The scale leaves the mask and the maximum, so that only the exponent needs it for each element.
// CHECK-LABEL: func.func @scaled(
// CHECK:       %[[DOT:.*]] = tile.dot
// CHECK:       %[[MASKED:.*]] = tile.map select(%{{.*}}, %[[DOT]],
// CHECK:       tile.reduce %[[MASKED]] kind="max"
// CHECK:       %[[SCALED:.*]] = tile.map mul(%[[MASKED]],
// CHECK:       tile.map sub(%[[SCALED]],
// CHECK:       tile.map exp2
func.func @scaled(%a: !tile.tensor<bf16[64, 64]>, %keep: !tile.tensor<bool[64, 64]>, %p: !tile.tensor<f32[64, 64]>) attributes {names = ["a", "keep", "p"]} {
  tile.stage label="scaled" {
    %c0 = tile.constant value="0" : i64
    %c1 = tile.constant value="1" : i64
    %false = tile.constant value="0" : i1
    %keep_tile = tile.load %keep, %false starts(%c0, %c0) steps(%c1, %c1) axes=[0, 1] : !tile.tile<bool[64, 64]>
    %zero_bf16 = tile.constant value="0.0" : bf16
    %a_tile = tile.load %a, %zero_bf16 starts(%c0, %c0) steps(%c1, %c1) axes=[0, 1] : !tile.tile<bf16[64, 64]>
    %a_tile_1 = tile.load %a, %zero_bf16 starts(%c0, %c0) steps(%c1, %c1) axes=[0, 1] : !tile.tile<bf16[64, 64]>
    %0 = tile.view %a_tile_1 axes=[1, 0] : !tile.tile<bf16[64, 64]>
    %1 = tile.dot %a_tile, %0 : !tile.tile<f32[64, 64]>
    %c0p125_f32 = tile.constant value="0.125" : f32
    %2 = tile.map mul(%1, %c0p125_f32) : !tile.tile<f32[64, 64]>
    %neg_inf = tile.constant value="-inf" : f32
    %s = tile.map select(%keep_tile, %2, %neg_inf) : !tile.tile<f32[64, 64]>
    %3 = tile.reduce %s kind="max" axis=1 : !tile.tile<f32[64, 1]>
    %4 = tile.map sub(%s, %3) : !tile.tile<f32[64, 64]>
    %5 = tile.map exp(%4) : !tile.tile<f32[64, 64]>
    tile.store %p, %5 starts(%c0, %c0) steps(%c1, %c1) axes=[0, 1]
  }
  func.return
}

// -----

// A finite mask is not scaled, so the scale stays before it.
// CHECK-LABEL: func.func @finite_mask(
// CHECK:       %[[SCALED:.*]] = tile.map mul
// CHECK:       %[[MASKED:.*]] = tile.map select(%{{.*}}, %[[SCALED]],
// CHECK:       tile.reduce %[[MASKED]] kind="max"
func.func @finite_mask(%a: !tile.tensor<bf16[64, 64]>, %keep: !tile.tensor<bool[64, 64]>, %p: !tile.tensor<f32[64, 64]>) attributes {names = ["a", "keep", "p"]} {
  tile.stage label="finite_mask" {
    %c0 = tile.constant value="0" : i64
    %c1 = tile.constant value="1" : i64
    %false = tile.constant value="0" : i1
    %keep_tile = tile.load %keep, %false starts(%c0, %c0) steps(%c1, %c1) axes=[0, 1] : !tile.tile<bool[64, 64]>
    %zero_bf16 = tile.constant value="0.0" : bf16
    %a_tile = tile.load %a, %zero_bf16 starts(%c0, %c0) steps(%c1, %c1) axes=[0, 1] : !tile.tile<bf16[64, 64]>
    %a_tile_1 = tile.load %a, %zero_bf16 starts(%c0, %c0) steps(%c1, %c1) axes=[0, 1] : !tile.tile<bf16[64, 64]>
    %0 = tile.view %a_tile_1 axes=[1, 0] : !tile.tile<bf16[64, 64]>
    %1 = tile.dot %a_tile, %0 : !tile.tile<f32[64, 64]>
    %c0p125_f32 = tile.constant value="0.125" : f32
    %2 = tile.map mul(%1, %c0p125_f32) : !tile.tile<f32[64, 64]>
    %3 = tile.constant value="-1.0000000150474662e+30" : f32
    %s = tile.map select(%keep_tile, %2, %3) : !tile.tile<f32[64, 64]>
    %4 = tile.reduce %s kind="max" axis=1 : !tile.tile<f32[64, 1]>
    %5 = tile.map sub(%s, %4) : !tile.tile<f32[64, 64]>
    %6 = tile.map exp(%5) : !tile.tile<f32[64, 64]>
    tile.store %p, %6 starts(%c0, %c0) steps(%c1, %c1) axes=[0, 1]
  }
  func.return
}
