// RUN: tilec opt %s -p form-fmas | filecheck %s

// sigmoid(b - x * w) is smooth in the difference, which becomes an FMA.
// CHECK-LABEL: func.func @affine(
// CHECK-NOT:   mul({{.*}}f32
// CHECK:       tile.map fma
!f32_1024 = !tile.tile<f32[1024], "r4 t128:1 r2">
func.func @affine(%x: !tile.tensor<f32["N"] unit 0 align 16 mappable>, %w: !tile.tensor<f32["N"] unit 0 align 16 mappable>, %b: f32, %y: !tile.tensor<f32["N"] unit 0 align 16 mappable>, %N: i64) attributes {names = ["x", "w", "b", "y", "N"], target = "sm_90a"} {
  %c1 = tile.constant value="1" : i64
  %zero_f32 = tile.constant value="0.0" : f32
  %log2e = tile.constant value="1.4426950408889634" : f32
  %one_f32 = tile.constant value="1.0" : f32
  %c1024 = tile.constant value="1024" : i64
  %N_1 = tile.assume %N low=1 high=268435456 divisor=16 : i64
  %0 = tile.map cdiv(%N_1, %c1024) : i64
  tile.stage blocks(%0) label="affine" warps=4 {
    %block = sm.query what="block" : i64
    %n = tile.map min(%block, %0) : i64
    %1 = tile.map mul(%n, %c1024) : i64
    %n_start = tile.assume %1 low=0 high=268435456 divisor=1 : i64
    %2 = tile.map add(%n_start, %c1024) : i64
    %n_stop = tile.map min(%2, %N_1) : i64
    %3 = tile.map sub(%n_stop, %n_start) : i64
    %n_length = tile.assume %3 low=1 high=1024 divisor=1 : i64
    %x_tile = tile.load %x, %zero_f32 starts(%n_start) steps(%c1) lengths(%n_length) axes=[0] vector=4 : !f32_1024
    %w_tile = tile.load %w, %zero_f32 starts(%n_start) steps(%c1) lengths(%n_length) axes=[0] vector=4 : !f32_1024
    %4 = tile.map mul(%x_tile, %w_tile) : !f32_1024
    %5 = tile.map sub(%b, %4) : !f32_1024
    %6 = tile.map neg(%5) {smooth} : !f32_1024
    %7 = tile.map mul(%6, %log2e) : !f32_1024
    %8 = tile.map quick_exp2(%7) : !f32_1024
    %9 = tile.map add(%one_f32, %8) : !f32_1024
    %10 = tile.map quick_reciprocal(%9) {smooth} : !f32_1024
    tile.store %y, %10 starts(%n_start) steps(%c1) lengths(%n_length) axes=[0] vector=4
  }
  func.return
}

// -----

// Squares cannot cancel, so their sum may lead to a root.
// CHECK-LABEL: func.func @norm(
// CHECK:       sm.warp_reduce {{.*}}fused
func.func @norm(%x: !tile.tensor<f32["M", 1024] unit 1 align 16 mappable>, %y: !tile.tensor<f32["M"] unit 0 align 16 mappable>, %M: i64) attributes {names = ["x", "y", "M"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero_f32 = tile.constant value="0.0" : f32
  %c1024 = tile.constant value="1024" : i64
  %c4 = tile.constant value="4" : i64
  %M_1 = tile.assume %M low=1 high=268435456 divisor=16 : i64
  %0 = tile.map cdiv(%M_1, %c4) : i64
  tile.stage blocks(%0) label="norm" warps=4 {
    %block = sm.query what="block" : i64
    %m = tile.map min(%block, %0) : i64
    %1 = tile.map mul(%m, %c4) : i64
    %m_start = tile.assume %1 low=0 high=268435456 divisor=1 : i64
    %2 = tile.map add(%m_start, %c4) : i64
    %m_stop = tile.map min(%2, %M_1) : i64
    %3 = tile.map sub(%m_stop, %m_start) : i64
    %m_length = tile.assume %3 low=1 high=4 divisor=1 : i64
    %x_tile = tile.load %x, %zero_f32 starts(%m_start, %c0) steps(%c1, %c1) lengths(%m_length, %c1024) axes=[0, 1] vector=4 : !tile.tile<f32[4, 1024], "t4:32, r4 t32:1 r8">
    %4 = tile.map mul(%x_tile, %x_tile) : !tile.tile<f32[4, 1024], "t4:32, r4 t32:1 r8">
    %5 = sm.warp_reduce %4 kind="add" axis=1 : !tile.tile<f32[4, 1], "t4:32, -">
    %6 = tile.view %5 axes=[0] : !tile.tile<f32[4], "t4:32">
    %7 = tile.map sqrt(%6) : !tile.tile<f32[4], "t4:32">
    tile.store %y, %7 starts(%m_start) steps(%c1) lengths(%m_length) axes=[0] vector=1
  }
  func.return
}

// -----

// total * keep + sum(x) becomes an FMA in its loop.
// CHECK-LABEL: func.func @running(
// CHECK:       sm.warp_reduce
// CHECK:       tile.map fma
// CHECK:       scf.yield
func.func @running(%x: !tile.tensor<f32["M", "N"] unit 1 align 16 mappable>, %keep: f32, %y: !tile.tensor<f32["M"] unit 0 align 16 mappable>, %M: i64, %N: i64) attributes {names = ["x", "keep", "y", "M", "N"], target = "sm_90a"} {
  %zero_f32 = tile.constant value="0.0" : f32
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %c4096 = tile.constant value="4096" : i64
  %M_1 = tile.assume %M low=1 high=268435456 divisor=16 : i64
  %N_1 = tile.assume %N low=1 high=268435456 divisor=16 : i64
  %0 = tile.map cdiv(%N_1, %c4096) : i64
  tile.stage blocks(%M_1) label="running" warps=4 {
    %block = sm.query what="block" : i64
    %i = tile.map min(%block, %M_1) : i64
    %total = tile.constant value="0.0" : !tile.tile<f32[1], "-">
    %total_1 = scf.for %n = %c0 to %0 step %c1 iter_args(%total_2 = %total) -> (!tile.tile<f32[1], "-">) : i64 {
      %1 = tile.map mul(%n, %c4096) : i64
      %n_start = tile.assume %1 low=0 high=268435456 divisor=1 : i64
      %2 = tile.map add(%n_start, %c4096) : i64
      %n_stop = tile.map min(%2, %N_1) : i64
      %3 = tile.map sub(%n_stop, %n_start) : i64
      %n_length = tile.assume %3 low=1 high=4096 divisor=1 : i64
      %4 = tile.map mul(%total_2, %keep) : !tile.tile<f32[1], "-">
      %5 = tile.map sub(%N_1, %n_start) : i64
      %6 = tile.map max(%5, %c0) : i64
      %7 = tile.map min(%n_length, %6) : i64
      %x_tile = tile.load %x, %zero_f32 starts(%i, %n_start) steps(%c1, %c1) lengths(%7) axes=[-1, 0] vector=4 : !tile.tile<f32[4096], "r4 t128:1 r8">
      %8 = sm.warp_reduce %x_tile kind="add" axis=0 : !tile.tile<f32[4], "t4:32">
      %9 = sm.to_shared %8 : !sm.shared<f32[4]>
      %10 = sm.from_shared %9 : !tile.tile<f32[4], "r4">
      %11 = sm.warp_reduce %10 kind="add" axis=0 : !tile.tile<f32[1], "-">
      %total_3 = tile.map add(%4, %11) : !tile.tile<f32[1], "-">
      scf.yield %total_3 : !tile.tile<f32[1], "-">
    }
    %12 = sm.to_shared %total_1 : !sm.shared<f32[1]>
    %13 = sm.from_shared %12 indices(%c0) : f32
    tile.store %y, %13 starts(%i) steps(%c1) axes=[-1]
  }
  func.return
}

// -----

// The tensor cores' own rounding is open, whatever follows.
// CHECK-LABEL: func.func @bands(
// CHECK:       sm.mma {{.*}}banded
// CHECK:       tile.map fma
// CHECK:       scf.yield
!f32_64x16 = !tile.tile<f32[64, 16], "t8:4 r2 t4:32, r2 t4:1 r2">
func.func @bands(%a: !tile.tensor<f8e4m3[256, 512] unit 1 align 16 mappable>, %b: !tile.tensor<f8e4m3[256, 512] unit 1 align 16 mappable>, %scale: f32, %c: !tile.tensor<f32[256, 256] unit 1 align 16 mappable>) attributes {names = ["a", "b", "scale", "c"], target = "sm_90a"} {
  %c128 = tile.constant value="128" : i64
  %c16 = tile.constant value="16" : i64
  %c4 = tile.constant value="4" : i64
  %c64 = tile.constant value="64" : i64
  %c1 = tile.constant value="1" : i64
  %c0 = tile.constant value="0" : i64
  %sms = sm.query what="multiprocessors" : i64
  %0 = tile.map min(%c64, %sms) : i64
  tile.stage blocks(%0) label="bands" warps=4 resident=1 {
    %a_1 = sm.channel slots=8 least=1 : !sm.channel<f8e4m3[64, 128] swizzle 128>
    %b_1 = sm.channel slots=8 least=1 : !sm.channel<f8e4m3[16, 128] swizzle 128>
    sm.open_channels
    sm.await_launch
    sm.role kind="producer" threads=32 {
      %block = sm.query what="block" : i64
      %blocks = sm.query what="blocks" : i64
      %1 = tile.assume %block low=0 high=536870912 divisor=1 : i64
      scf.for %2 = %1 to %c64 step %blocks : i64 {
        %m = tile.map urem(%2, %c4) : i64
        %n = tile.map udiv(%2, %c4) : i64
        %3 = tile.map mul(%m, %c64) : i64
        %m_start = tile.assume %3 low=0 high=256 divisor=1 : i64
        %4 = tile.map mul(%n, %c16) : i64
        %n_start = tile.assume %4 low=0 high=256 divisor=1 : i64
        %5 = tile.map cast(%m_start) : i32
        %6 = tile.map cast(%n_start) : i32
        scf.for %k = %c0 to %c4 step %c1 : i64 {
          %7 = tile.map mul(%k, %c128) : i64
          %k_start = tile.assume %7 low=0 high=512 divisor=1 : i64
          %8 = tile.map cast(%k_start) : i32
          sm.fetch %a_1, %a starts(%5, %8) axes=[0, 1]
          sm.fetch %b_1, %b starts(%6, %8) axes=[0, 1]
        }
      } {grid}
    }
    sm.role kind="consumer" threads=128 {
      %block_1 = sm.query what="block" : i64
      %blocks_1 = sm.query what="blocks" : i64
      %9 = tile.assume %block_1 low=0 high=536870912 divisor=1 : i64
      scf.for %10 = %9 to %c64 step %blocks_1 : i64 {
        %m_1 = tile.map urem(%10, %c4) : i64
        %n_1 = tile.map udiv(%10, %c4) : i64
        %11 = tile.map mul(%m_1, %c64) : i64
        %m_start_1 = tile.assume %11 low=0 high=256 divisor=1 : i64
        %m_stop = tile.map add(%m_start_1, %c64) : i64
        %12 = tile.map sub(%m_stop, %m_start_1) : i64
        %m_length = tile.assume %12 low=1 high=64 divisor=1 : i64
        %13 = tile.map mul(%n_1, %c16) : i64
        %n_start_1 = tile.assume %13 low=0 high=256 divisor=1 : i64
        %n_stop = tile.map add(%n_start_1, %c16) : i64
        %14 = tile.map sub(%n_stop, %n_start_1) : i64
        %n_length = tile.assume %14 low=1 high=16 divisor=1 : i64
        %acc = tile.constant value="0.0" : !f32_64x16
        %acc_1 = scf.for %k_1 = %c0 to %c4 step %c1 iter_args(%acc_2 = %acc) -> (!f32_64x16) : i64 {
          %a_slot = sm.take %a_1 peeks=unit : !sm.shared<f8e4m3[64, 128] swizzle 128>
          %b_slot = sm.take %b_1 peeks=unit : !sm.shared<f8e4m3[16, 128] swizzle 128>
          %15 = sm.mma %a_slot, %b_slot banded=unit contracted=[1, 1] : !f32_64x16
          %16 = tile.map mul(%15, %scale) : !f32_64x16
          %acc_3 = tile.map add(%acc_2, %16) : !f32_64x16
          %acc_4 = sm.await values(%acc_3) pending=0 : !f32_64x16
          sm.release %b_1
          sm.release %a_1
          scf.yield %acc_4 : !f32_64x16
        } {schedule = #tile.schedule<overlap = "promoted">}
        %17 = tile.map floor(%acc_1) : !f32_64x16
        tile.store %c, %17 starts(%m_start_1, %n_start_1) steps(%c1, %c1) lengths(%m_length, %n_length) axes=[0, 1] vector=2
      } {grid}
    }
  }
  func.return
}

// -----

// A product of two bf16 does not round.
// CHECK-LABEL: func.func @exact(
// CHECK:       tile.map fma
!f32_1024 = !tile.tile<f32[1024], "r8 t128:1">
func.func @exact(%a: !tile.tensor<bf16["N"] unit 0 align 16 mappable>, %b: !tile.tensor<bf16["N"] unit 0 align 16 mappable>, %y: !tile.tensor<f32["N"] unit 0 align 16 mappable>, %N: i64) attributes {names = ["a", "b", "y", "N"], target = "sm_90a"} {
  %c1 = tile.constant value="1" : i64
  %zero_bf16 = tile.constant value="0.0" : bf16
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
    %a_tile = tile.load %a, %zero_bf16 starts(%n_start) steps(%c1) lengths(%n_length) axes=[0] vector=8 : !tile.tile<bf16[1024], "r8 t128:1">
    %4 = tile.map cast(%a_tile) : !f32_1024
    %5 = tile.map mul(%4, %4) : !f32_1024
    %b_tile = tile.load %b, %zero_bf16 starts(%n_start) steps(%c1) lengths(%n_length) axes=[0] vector=8 : !tile.tile<bf16[1024], "r8 t128:1">
    %6 = tile.map cast(%b_tile) : !f32_1024
    %7 = tile.map mul(%6, %6) : !f32_1024
    %8 = tile.map sub(%5, %7) : !f32_1024
    %9 = tile.map sqrt(%8) : !f32_1024
    tile.store %y, %9 starts(%n_start) steps(%c1) lengths(%n_length) axes=[0] vector=4
  }
  func.return
}

// -----

// p * p - q * q, p * c - mean(p * c) and exp(p * d - q) could show an unrounded product.
// CHECK-LABEL: func.func @apart(
// CHECK-NOT:   fma
// CHECK-NOT:   fused
!f32_64x64 = !tile.tile<f32[64, 64], "t16:16 r4, r4 t16:1">
func.func @apart(%a: !tile.tensor<f32["M", 64] unit 1 align 16 mappable>, %b: !tile.tensor<f32["M", 64] unit 1 align 16 mappable>, %c: f32, %d: f32, %y: !tile.tensor<f32[3, "M", 64] unit 2 align 16 mappable>, %M: i64) attributes {names = ["a", "b", "c", "d", "y", "M"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero_f32 = tile.constant value="0.0" : f32
  %log2e = tile.constant value="1.4426950408889634" : f32
  %c2 = tile.constant value="2" : i64
  %c64 = tile.constant value="64" : i64
  %true = tile.constant value="1" : i1
  %0 = tile.constant value="0.015625" : f32
  %M_1 = tile.assume %M low=1 high=268435456 divisor=1 : i64
  %1 = tile.map cdiv(%M_1, %c64) : i64
  tile.stage blocks(%1) label="apart" warps=8 {
    %block = sm.query what="block" : i64
    %m = tile.map min(%block, %1) : i64
    %2 = tile.map mul(%m, %c64) : i64
    %m_start = tile.assume %2 low=0 high=268435456 divisor=1 : i64
    %3 = tile.map add(%m_start, %c64) : i64
    %m_stop = tile.map min(%3, %M_1) : i64
    %4 = tile.map sub(%m_stop, %m_start) : i64
    %m_length = tile.assume %4 low=1 high=64 divisor=1 : i64
    %p = tile.load %a, %zero_f32 starts(%m_start, %c0) steps(%c1, %c1) lengths(%m_length, %c64) axes=[0, 1] vector=4 : !f32_64x64
    %q = tile.load %b, %zero_f32 starts(%m_start, %c0) steps(%c1, %c1) lengths(%m_length, %c64) axes=[0, 1] vector=4 : !f32_64x64
    %5 = tile.map mul(%p, %p) : !f32_64x64
    %6 = tile.map mul(%q, %q) : !f32_64x64
    %7 = tile.map sub(%5, %6) : !f32_64x64
    tile.store %y, %7 starts(%c0, %m_start, %c0) steps(%c1, %c1, %c1) lengths(%m_length, %c64) mask(%true) axes=[-1, 0, 1] vector=4
    %8 = tile.map mul(%p, %c) : !f32_64x64
    %9 = sm.warp_reduce %8 kind="add" axis=1 : !tile.tile<f32[64, 1], "t16:16 r4, -">
    %10 = tile.map mul(%9, %0) : !tile.tile<f32[64, 1], "t16:16 r4, -">
    %11 = tile.map sub(%8, %10) : !f32_64x64
    tile.store %y, %11 starts(%c1, %m_start, %c0) steps(%c1, %c1, %c1) lengths(%m_length, %c64) mask(%true) axes=[-1, 0, 1] vector=4
    %12 = tile.map mul(%p, %d) : !f32_64x64
    %13 = tile.map sub(%12, %q) : !f32_64x64
    %14 = tile.map mul(%13, %log2e) : !f32_64x64
    %15 = tile.map quick_exp2(%14) : !f32_64x64
    tile.store %y, %15 starts(%c2, %m_start, %c0) steps(%c1, %c1, %c1) lengths(%m_length, %c64) mask(%true) axes=[-1, 0, 1] vector=4
  }
  func.return
}

// -----

// A half moves into the sum, which rounds alike. A third would not.
// CHECK-LABEL: func.func @gated(
// CHECK:       %[[GATE:.*]] = tile.map fma(%y,
// CHECK-NEXT:  tile.map mul(%x, %[[GATE]])
// CHECK:       tile.map mul(%x, %third)
// CHECK-NEXT:  tile.map add(%y, %two)
func.func @gated(%x: f32, %y: f32, %z: !tile.tensor<f32[2] unit 0 align 16>) attributes {names = ["x", "y", "z"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %half = tile.constant value="0.5" : f32
  %third = tile.constant value="0.3333" : f32
  %one = tile.constant value="1.0" : f32
  %two = tile.constant value="2.0" : f32
  tile.stage blocks(%c1) label="gated" warps=1 {
    %0 = tile.map mul(%half, %x) : f32
    %1 = tile.map add(%one, %y) : f32
    %2 = tile.map mul(%0, %1) : f32
    tile.store %z, %2 starts(%c0) steps(%c1) axes=[-1]
    %3 = tile.map mul(%x, %third) : f32
    %4 = tile.map add(%y, %two) : f32
    %5 = tile.map mul(%3, %4) : f32
    tile.store %z, %5 starts(%c1) steps(%c1) axes=[-1]
  }
  func.return
}
