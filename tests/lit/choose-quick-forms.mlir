// RUN: tilec opt %s -p choose-quick-forms | filecheck %s

// tanh(a / (sqrt(b) + eps)), and a quotient stored in bf16, hide the quick forms' errors.
// CHECK-LABEL: func.func @smooth(
// CHECK:       quick_sqrt
// CHECK:       quick_div
// CHECK:       quick_exp2
// CHECK:       quick_reciprocal
// CHECK:       quick_div
!f32_1024 = !tile.tile<f32[1024], "r8 t128:1">
func.func @smooth(%a: !tile.tensor<f32["N"] unit 0 align 16 mappable>, %b: !tile.tensor<f32["N"] unit 0 align 16 mappable>, %eps: f32, %y: !tile.tensor<f32["N"] unit 0 align 16 mappable>, %z: !tile.tensor<bf16["N"] unit 0 align 16 mappable>, %N: i64) attributes {names = ["a", "b", "eps", "y", "z", "N"], target = "sm_90a"} {
  %c1 = tile.constant value="1" : i64
  %zero_f32 = tile.constant value="0.0" : f32
  %0 = tile.constant value="0.016437431797385216" : f32
  %1 = tile.constant value="-0.05267173796892166" : f32
  %2 = tile.constant value="0.13320724666118622" : f32
  %3 = tile.constant value="-0.3333294689655304" : f32
  %4 = tile.constant value="2.885390043258667" : f32
  %one_f32 = tile.constant value="1.0" : f32
  %c2_f32 = tile.constant value="2.0" : f32
  %5 = tile.constant value="0.550000011920929" : f32
  %c1024 = tile.constant value="1024" : i64
  %N_1 = tile.assume %N low=1 high=268435456 divisor=16 : i64
  %6 = tile.map cdiv(%N_1, %c1024) : i64
  tile.stage blocks(%6) label="smooth" warps=4 {
    %block = sm.query what="block" : i64
    %n = tile.map min(%block, %6) : i64
    %7 = tile.map mul(%n, %c1024) : i64
    %n_start = tile.assume %7 low=0 high=268435456 divisor=1 : i64
    %8 = tile.map add(%n_start, %c1024) : i64
    %n_stop = tile.map min(%8, %N_1) : i64
    %9 = tile.map sub(%n_stop, %n_start) : i64
    %n_length = tile.assume %9 low=1 high=1024 divisor=1 : i64
    %a_tile = tile.load %a, %zero_f32 starts(%n_start) steps(%c1) lengths(%n_length) axes=[0] vector=4 : !f32_1024
    %b_tile = tile.load %b, %zero_f32 starts(%n_start) steps(%c1) lengths(%n_length) axes=[0] vector=4 : !f32_1024
    %10 = tile.map sqrt(%b_tile) : !f32_1024
    %11 = tile.map add(%10, %eps) : !f32_1024
    %12 = tile.map div(%a_tile, %11) : !f32_1024
    %s = tile.map mul(%12, %12) : !f32_1024
    %13 = tile.map fma(%s, %0, %1) : !f32_1024
    %14 = tile.map fma(%13, %s, %2) : !f32_1024
    %p = tile.map fma(%14, %s, %3) : !f32_1024
    %t = tile.map abs(%12) : !f32_1024
    %15 = tile.map mul(%t, %4) : !f32_1024
    %16 = tile.map exp2(%15) {smooth} : !f32_1024
    %17 = tile.map add(%16, %one_f32) : !f32_1024
    %18 = tile.map div(%c2_f32, %17) {smooth} : !f32_1024
    %far = tile.map sub(%one_f32, %18) : !f32_1024
    %19 = tile.map lt(%t, %5) {smooth} : !tile.tile<bool[1024], "r8 t128:1">
    %20 = tile.map fma(%p, %s, %one_f32) : !f32_1024
    %21 = tile.map mul(%20, %12) : !f32_1024
    %22 = tile.map lt(%12, %zero_f32) {smooth} : !tile.tile<bool[1024], "r8 t128:1">
    %23 = tile.map neg(%far) : !f32_1024
    %24 = tile.map select(%22, %23, %far) : !f32_1024
    %25 = tile.map select(%19, %21, %24) : !f32_1024
    tile.store %y, %25 starts(%n_start) steps(%c1) lengths(%n_length) axes=[0] vector=4
    %26 = tile.map div(%b_tile, %a_tile) : !f32_1024
    %27 = tile.map cast(%26) : !tile.tile<bf16[1024], "r8 t128:1">
    tile.store %z, %27 starts(%n_start) steps(%c1) lengths(%n_length) axes=[0] vector=8
  }
  func.return
}

// -----

// A root stored in f32, the operand of a floor and a quotient stored in fp8 would show them.
// CHECK-LABEL: func.func @exact(
// CHECK-NOT:   quick
!f32_1024 = !tile.tile<f32[1024], "r8 t128:1">
func.func @exact(%a: !tile.tensor<f32["N"] unit 0 align 16 mappable>, %b: !tile.tensor<f32["N"] unit 0 align 16 mappable>, %y: !tile.tensor<f32["N"] unit 0 align 16 mappable>, %z: !tile.tensor<bf16["N"] unit 0 align 16 mappable>, %q: !tile.tensor<f8e4m3["N"] unit 0 align 16 mappable>, %N: i64) attributes {names = ["a", "b", "y", "z", "q", "N"], target = "sm_90a"} {
  %c1 = tile.constant value="1" : i64
  %zero_f32 = tile.constant value="0.0" : f32
  %c2_f32 = tile.constant value="2.0" : f32
  %c1024 = tile.constant value="1024" : i64
  %N_1 = tile.assume %N low=1 high=268435456 divisor=16 : i64
  %0 = tile.map cdiv(%N_1, %c1024) : i64
  tile.stage blocks(%0) label="exact" warps=4 {
    %block = sm.query what="block" : i64
    %n = tile.map min(%block, %0) : i64
    %1 = tile.map mul(%n, %c1024) : i64
    %n_start = tile.assume %1 low=0 high=268435456 divisor=1 : i64
    %2 = tile.map add(%n_start, %c1024) : i64
    %n_stop = tile.map min(%2, %N_1) : i64
    %3 = tile.map sub(%n_stop, %n_start) : i64
    %n_length = tile.assume %3 low=1 high=1024 divisor=1 : i64
    %a_tile = tile.load %a, %zero_f32 starts(%n_start) steps(%c1) lengths(%n_length) axes=[0] vector=4 : !f32_1024
    %4 = tile.map sqrt(%a_tile) : !f32_1024
    %5 = tile.map neg(%4) : !f32_1024
    tile.store %y, %5 starts(%n_start) steps(%c1) lengths(%n_length) axes=[0] vector=4
    %6 = tile.map log2(%a_tile) : !f32_1024
    %7 = tile.map mul(%6, %c2_f32) : !f32_1024
    %b_tile = tile.load %b, %zero_f32 starts(%n_start) steps(%c1) lengths(%n_length) axes=[0] vector=4 : !f32_1024
    %8 = tile.map exp2(%b_tile) : !f32_1024
    %9 = tile.map add(%7, %8) : !f32_1024
    %10 = tile.map rsqrt(%b_tile) : !f32_1024
    %11 = tile.map add(%9, %10) : !f32_1024
    %12 = tile.map floor(%11) : !f32_1024
    %13 = tile.map cast(%12) : !tile.tile<bf16[1024], "r8 t128:1">
    tile.store %z, %13 starts(%n_start) steps(%c1) lengths(%n_length) axes=[0] vector=8
    %14 = tile.map div(%a_tile, %b_tile) : !f32_1024
    %15 = tile.map cast(%14) : !tile.tile<f8e4m3[1024], "r8 t128:1">
    tile.store %q, %15 starts(%n_start) steps(%c1) lengths(%n_length) axes=[0] vector=8
  }
  func.return
}

// -----

// `exp` has no exact form, and a row's divisor is inverted once.
// CHECK-LABEL: func.func @shared(
// CHECK:       quick_exp2
// CHECK:       quick_reciprocal
// CHECK-NOT:   div(
// CHECK:       tile.map fma
// CHECK-NOT:   div(
// CHECK:       tile.store
!f32_4x1024 = !tile.tile<f32[4, 1024], "t4:32, r4 t32:1 r8">
func.func @shared(%x: !tile.tensor<f32["M", 1024] unit 1 align 16 mappable>, %y: !tile.tensor<f32["M", 1024] unit 1 align 16 mappable>, %M: i64) attributes {names = ["x", "y", "M"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero_f32 = tile.constant value="0.0" : f32
  %log2e = tile.constant value="1.4426950408889634" : f32
  %c1024 = tile.constant value="1024" : i64
  %c4 = tile.constant value="4" : i64
  %M_1 = tile.assume %M low=1 high=268435456 divisor=1 : i64
  %0 = tile.map cdiv(%M_1, %c4) : i64
  tile.stage blocks(%0) label="shared" warps=4 {
    %block = sm.query what="block" : i64
    %m = tile.map min(%block, %0) : i64
    %1 = tile.map mul(%m, %c4) : i64
    %m_start = tile.assume %1 low=0 high=268435456 divisor=1 : i64
    %2 = tile.map add(%m_start, %c4) : i64
    %m_stop = tile.map min(%2, %M_1) : i64
    %3 = tile.map sub(%m_stop, %m_start) : i64
    %m_length = tile.assume %3 low=1 high=4 divisor=1 : i64
    %x_tile = tile.load %x, %zero_f32 starts(%m_start, %c0) steps(%c1, %c1) lengths(%m_length, %c1024) axes=[0, 1] vector=4 : !f32_4x1024
    %4 = tile.map mul(%x_tile, %log2e) : !f32_4x1024
    %e = tile.map exp2(%4) : !f32_4x1024
    %5 = sm.warp_reduce %e kind="add" axis=1 : !tile.tile<f32[4, 1], "t4:32, -">
    %6 = tile.map div(%e, %5) : !f32_4x1024
    tile.store %y, %6 starts(%m_start, %c0) steps(%c1, %c1) lengths(%m_length, %c1024) axes=[0, 1] vector=4
  }
  func.return
}
