// RUN: tilec opt %s -p fold-exponents | filecheck %s

// Each score costs one FMA. A warp with a large row computes its sums again, from the rounded differences.
// CHECK-LABEL: func.func @summed(
// CHECK:       %[[S:.*]] = sm.await
// CHECK:       %[[EXPONENT:.*]] = tile.map fma(%[[S]],
// CHECK:       %[[ANY:.*]] = sm.any_in_warp
// CHECK-NEXT:  tile.map exp2(%[[EXPONENT]])
// CHECK:       scf.if %[[ANY]]
// CHECK:       %[[SCALED:.*]] = tile.map mul(%[[S]],
// CHECK-NEXT:  tile.map sub(%[[SCALED]],
// CHECK:       tile.map exp2
!f32_64x4 = !tile.tile<f32[64, 4], "t8:4 r2 t4:32, t4:1">
!f32_64x64 = !tile.tile<f32[64, 64], "t8:4 r2 t4:32, r2 t4:1 r8">
func.func @summed(%q: !tile.tensor<bf16[64, 64] unit 1 align 16 mappable>, %k: !tile.tensor<bf16["N", 64, 64] unit 2 align 16 mappable>, %top: !tile.tensor<f32[64] unit 0 align 16 mappable>, %total: !tile.tensor<f32[64] unit 0 align 16 mappable>, %N: i64) attributes {names = ["q", "k", "top", "total", "N"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %0 = tile.constant value="0.30000001192092896" : f32
  %zero_f32 = tile.constant value="0.0" : f32
  %log2e = tile.constant value="1.4426950408889634" : f32
  %c64 = tile.constant value="64" : i64
  %zero_i32 = tile.constant value="0" : i32
  %N_1 = tile.assume %N low=1 high=268435456 divisor=1 : i64
  tile.stage blocks(%c1) label="summed" warps=4 resident=1 {
    %q_1 = sm.channel slots=2 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    %k_1 = sm.channel slots=8 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    sm.open_channels
    sm.await_launch
    sm.role kind="producer" threads=32 {
      sm.fetch %q_1, %q starts(%zero_i32, %zero_i32) axes=[0, 1]
      scf.for %i = %c0 to %N_1 step %c1 : i64 {
        %1 = tile.map cast(%i) : i32
        sm.fetch %k_1, %k starts(%1, %zero_i32, %zero_i32) axes=[1, 2]
      }
    }
    sm.role kind="consumer" threads=128 {
      %q_slot = sm.take %q_1 : !sm.shared<bf16[64, 64] swizzle 128>
      %top_tile = tile.load %top, %zero_f32 starts(%c0) steps(%c1) lengths(%c64, %c1) axes=[0] vector=1 : !tile.tile<f32[64, 1], "t8:4 r2 t4:32, -">
      %2 = tile.iota axis=1 : !tile.tile<i64[1, 4], "-, t4:1">
      %3 = tile.constant value="0.0" : !tile.tile<f32[64, 1], "t8:4 r2 t4:32, -">
      %4 = tile.map eq(%2, %c0) : !tile.tile<bool[1, 4], "-, t4:1">
      %5 = tile.map select(%4, %3, %zero_f32) : !f32_64x4
      %running = scf.for %i_1 = %c0 to %N_1 step %c1 iter_args(%running_1 = %5) -> (!f32_64x4) : i64 {
        %k_slot = sm.take %k_1 : !sm.shared<bf16[64, 64] swizzle 128>
        %6 = sm.mma %q_slot, %k_slot contracted=[1, 0] : !f32_64x64
        %7 = sm.await values(%6) pending=0 : !f32_64x64
        sm.release %k_1
        %8 = tile.map mul(%7, %0) : !f32_64x64
        %9 = tile.map sub(%8, %top_tile) : !f32_64x64
        %10 = tile.map mul(%9, %log2e) : !f32_64x64
        %11 = tile.map exp2(%10) : !f32_64x64
        %12 = sm.warp_reduce %11 kind="add" axis=1 : !f32_64x4
        %13 = tile.map add(%running_1, %12) : !f32_64x4
        scf.yield %13 : !f32_64x4
      } {schedule = #tile.schedule<overlap = "serial">}
      %14 = tile.reduce %running kind="add" axis=1 : !tile.tile<f32[64, 1], "t8:4 r2 t4:32, -">
      %running_2 = tile.view %14 axes=[0] : !tile.tile<f32[64], "t8:4 r2 t4:32">
      sm.release %q_1
      tile.store %total, %running_2 starts(%c0) steps(%c1) lengths(%c64) axes=[0] vector=1
    }
  }
  func.return
}

// -----

// A weight that is stored in f32 would show the FMA's error.
// CHECK-LABEL: func.func @stored(
// CHECK-NOT:   fma
!f32_64x64 = !tile.tile<f32[64, 64], "t8:4 r2 t4:32, r2 t4:1 r8">
func.func @stored(%q: !tile.tensor<bf16[64, 64] unit 1 align 16 mappable>, %k: !tile.tensor<bf16["N", 64, 64] unit 2 align 16 mappable>, %top: !tile.tensor<f32[64] unit 0 align 16 mappable>, %p: !tile.tensor<f32["N", 64, 64] unit 2 align 16 mappable>, %N: i64) attributes {names = ["q", "k", "top", "p", "N"], target = "sm_90a"} {
  %zero_i32 = tile.constant value="0" : i32
  %c64 = tile.constant value="64" : i64
  %log2e = tile.constant value="1.4426950408889634" : f32
  %zero_f32 = tile.constant value="0.0" : f32
  %0 = tile.constant value="0.30000001192092896" : f32
  %c1 = tile.constant value="1" : i64
  %c0 = tile.constant value="0" : i64
  %N_1 = tile.assume %N low=1 high=268435456 divisor=1 : i64
  tile.stage blocks(%c1) label="stored" warps=4 resident=1 {
    %q_1 = sm.channel slots=2 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    %k_1 = sm.channel slots=8 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    sm.open_channels
    sm.await_launch
    sm.role kind="producer" threads=32 {
      sm.fetch %q_1, %q starts(%zero_i32, %zero_i32) axes=[0, 1]
      scf.for %i = %c0 to %N_1 step %c1 : i64 {
        %1 = tile.map cast(%i) : i32
        sm.fetch %k_1, %k starts(%1, %zero_i32, %zero_i32) axes=[1, 2]
      }
    }
    sm.role kind="consumer" threads=128 {
      %q_slot = sm.take %q_1 : !sm.shared<bf16[64, 64] swizzle 128>
      %top_tile = tile.load %top, %zero_f32 starts(%c0) steps(%c1) lengths(%c64, %c1) axes=[0] vector=1 : !tile.tile<f32[64, 1], "t8:4 r2 t4:32, -">
      scf.for %i_1 = %c0 to %N_1 step %c1 : i64 {
        %k_slot = sm.take %k_1 : !sm.shared<bf16[64, 64] swizzle 128>
        %2 = sm.mma %q_slot, %k_slot contracted=[1, 0] : !f32_64x64
        %3 = sm.await values(%2) pending=0 : !f32_64x64
        sm.release %k_1
        %4 = tile.map mul(%3, %0) : !f32_64x64
        %5 = tile.map sub(%4, %top_tile) : !f32_64x64
        %6 = tile.map mul(%5, %log2e) : !f32_64x64
        %7 = tile.map exp2(%6) : !f32_64x64
        %8 = tile.map lt(%i_1, %N_1) : i1
        tile.store %p, %7 starts(%i_1, %c0, %c0) steps(%c1, %c1, %c1) lengths(%c64, %c64) mask(%8) axes=[-1, 0, 1] vector=2
      } {schedule = #tile.schedule<overlap = "serial">}
      sm.release %q_1
    }
  }
  func.return
}

// -----

// A scale that is a power of two, and a factor after the power, cost nothing more for each score.
// CHECK-LABEL: func.func @headroom(
// CHECK:       %[[INTERCEPT:.*]] = tile.map add({{.*}}, %offset) : !tile.tile<f32[64, 1]
// CHECK:       %[[EXPONENT:.*]] = tile.map fma({{.*}}, %[[INTERCEPT]])
// CHECK:       %[[POWER:.*]] = tile.map exp2(%[[EXPONENT]])
// CHECK-NEXT:  sm.warp_reduce %[[POWER]]
!f32_64x4 = !tile.tile<f32[64, 4], "t8:4 r2 t4:32, t4:1">
!f32_64x64 = !tile.tile<f32[64, 64], "t8:4 r2 t4:32, r2 t4:1 r8">
func.func @headroom(%q: !tile.tensor<bf16[64, 64] unit 1 align 16 mappable>, %k: !tile.tensor<bf16["N", 64, 64] unit 2 align 16 mappable>, %top: !tile.tensor<f32[64] unit 0 align 16 mappable>, %total: !tile.tensor<f32[64] unit 0 align 16 mappable>, %bits: f32, %N: i64) attributes {names = ["q", "k", "top", "total", "bits", "N"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %0 = tile.constant value="0.125" : f32
  %zero_f32 = tile.constant value="0.0" : f32
  %log2e = tile.constant value="1.4426950408889634" : f32
  %c64 = tile.constant value="64" : i64
  %zero_i32 = tile.constant value="0" : i32
  %N_1 = tile.assume %N low=1 high=268435456 divisor=1 : i64
  tile.stage blocks(%c1) label="headroom" warps=4 resident=1 {
    %q_1 = sm.channel slots=2 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    %k_1 = sm.channel slots=8 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    sm.open_channels
    sm.await_launch
    sm.role kind="producer" threads=32 {
      sm.fetch %q_1, %q starts(%zero_i32, %zero_i32) axes=[0, 1]
      scf.for %i = %c0 to %N_1 step %c1 : i64 {
        %1 = tile.map cast(%i) : i32
        sm.fetch %k_1, %k starts(%1, %zero_i32, %zero_i32) axes=[1, 2]
      }
    }
    sm.role kind="consumer" threads=128 {
      %q_slot = sm.take %q_1 : !sm.shared<bf16[64, 64] swizzle 128>
      %top_tile = tile.load %top, %zero_f32 starts(%c0) steps(%c1) lengths(%c64, %c1) axes=[0] vector=1 : !tile.tile<f32[64, 1], "t8:4 r2 t4:32, -">
      %2 = tile.iota axis=1 : !tile.tile<i64[1, 4], "-, t4:1">
      %3 = tile.constant value="0.0" : !tile.tile<f32[64, 1], "t8:4 r2 t4:32, -">
      %4 = tile.map eq(%2, %c0) : !tile.tile<bool[1, 4], "-, t4:1">
      %5 = tile.map select(%4, %3, %zero_f32) : !f32_64x4
      %offset = tile.map min(%bits, %zero_f32) : f32
      %factor = tile.map exp2(%offset) : f32
      %running = scf.for %i_1 = %c0 to %N_1 step %c1 iter_args(%running_1 = %5) -> (!f32_64x4) : i64 {
        %k_slot = sm.take %k_1 : !sm.shared<bf16[64, 64] swizzle 128>
        %6 = sm.mma %q_slot, %k_slot contracted=[1, 0] : !f32_64x64
        %7 = sm.await values(%6) pending=0 : !f32_64x64
        sm.release %k_1
        %8 = tile.map mul(%7, %0) : !f32_64x64
        %9 = tile.map sub(%8, %top_tile) : !f32_64x64
        %10 = tile.map mul(%9, %log2e) : !f32_64x64
        %11 = tile.map exp2(%10) : !f32_64x64
        %lowered = tile.map mul(%11, %factor) : !f32_64x64
        %12 = sm.warp_reduce %lowered kind="add" axis=1 : !f32_64x4
        %13 = tile.map add(%running_1, %12) : !f32_64x4
        scf.yield %13 : !f32_64x4
      } {schedule = #tile.schedule<overlap = "serial">}
      %14 = tile.reduce %running kind="add" axis=1 : !tile.tile<f32[64, 1], "t8:4 r2 t4:32, -">
      %running_2 = tile.view %14 axes=[0] : !tile.tile<f32[64], "t8:4 r2 t4:32">
      sm.release %q_1
      tile.store %total, %running_2 starts(%c0) steps(%c1) lengths(%c64) axes=[0] vector=1
    }
  }
  func.return
}
