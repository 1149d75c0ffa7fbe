// RUN: tilec opt %s -p split-masked-loops | filecheck %s

// A window has masked iterations at both ends, and none between.
// CHECK-LABEL: func.func @window(
// CHECK:       sm.role kind="consumer"
// CHECK:       scf.for {{.*}} iter_args
// CHECK:       tile.map select({{.*}} : !tile.tile<f32[
// CHECK:       scf.for {{.*}} iter_args
// CHECK-NOT:   tile.map select({{.*}} : !tile.tile<f32[
// CHECK:       scf.for {{.*}} iter_args
// CHECK:       tile.map select({{.*}} : !tile.tile<f32[
!f32_128x4 = !tile.tile<f32[128, 4], "t8:4 r2 t8:32, t4:1">
!i64_128 = !tile.tile<i64[128], "t8:4 r2 t8:32">
!i64_256 = !tile.tile<i64[256], "r2 t4:1 r32">
!bool_128x256 = !tile.tile<bool[128, 256], "t8:4 r2 t8:32, r2 t4:1 r32">
func.func @window(%q: !tile.tensor<bf16["S", 64] unit 1 align 16 mappable>, %k: !tile.tensor<bf16["S", 64] unit 1 align 16 mappable>, %y: !tile.tensor<f32["S"] unit 0 align 16 mappable>, %S: i64) attributes {names = ["q", "k", "y", "S"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %c1000 = tile.constant value="1000" : i64
  %neg_inf = tile.constant value="-inf" : f32
  %c128 = tile.constant value="128" : i64
  %c256 = tile.constant value="256" : i64
  %c2 = tile.constant value="2" : i64
  %zero_i32 = tile.constant value="0" : i32
  %S_1 = tile.assume %S low=1 high=268435456 divisor=16 : i64
  %0 = tile.map cdiv(%S_1, %c128) : i64
  %sms = sm.query what="multiprocessors" : i64
  %1 = tile.map cdiv(%0, %c2) : i64
  %2 = tile.map min(%1, %sms) : i64
  %3 = tile.map sub(%0, %c1) : i64
  tile.stage blocks(%2) label="window" warps=8 resident=1 {
    %q_1 = sm.channel slots=2 least=1 : !sm.channel<bf16[128, 64] swizzle 128>
    %k_1 = sm.channel slots=8 least=1 : !sm.channel<bf16[256, 64] swizzle 128>
    sm.open_channels
    sm.await_launch
    sm.role kind="producer" threads=128 registers=40 {
      %block = sm.query what="block" : i64
      %blocks = sm.query what="blocks" : i64
      %4 = tile.assume %block low=0 high=536870912 divisor=1 : i64
      scf.for %5 = %4 to %1 step %blocks : i64 {
        %6 = tile.map min(%5, %1) : i64
        %7 = tile.map sub(%3, %6) : i64
        %8 = tile.map max(%7, %c0) : i64
        %9 = tile.map eq(%8, %6) : i1
        %10 = tile.map select(%9, %c1, %c2) : i64
        scf.for %11 = %c0 to %10 step %c1 : i64 {
          %12 = tile.map eq(%11, %c0) : i1
          %m = tile.map select(%12, %8, %6) : i64
          %13 = tile.map mul(%m, %c128) : i64
          %m_start = tile.assume %13 low=0 high=268435456 divisor=1 : i64
          %14 = tile.map add(%m_start, %c128) : i64
          %m_stop = tile.map min(%14, %S_1) : i64
          %15 = tile.map cdiv(%m_stop, %c256) : i64
          %16 = tile.map cast(%m_start) : i32
          sm.fetch %q_1, %q starts(%16, %zero_i32) axes=[0, 1]
          scf.for %n = %c0 to %15 step %c1 : i64 {
            %17 = tile.map mul(%n, %c256) : i64
            %n_start = tile.assume %17 low=0 high=268435456 divisor=1 : i64
            %18 = tile.map cast(%n_start) : i32
            sm.fetch %k_1, %k starts(%18, %zero_i32) axes=[0, 1]
          }
        } {grid}
      } {grid}
    }
    sm.role kind="consumer" threads=256 registers=232 {
      %block_1 = sm.query what="block" : i64
      %blocks_1 = sm.query what="blocks" : i64
      %19 = tile.assume %block_1 low=0 high=536870912 divisor=1 : i64
      scf.for %20 = %19 to %1 step %blocks_1 : i64 {
        %21 = tile.map min(%20, %1) : i64
        %22 = tile.map sub(%3, %21) : i64
        %23 = tile.map max(%22, %c0) : i64
        %24 = tile.map eq(%23, %21) : i1
        %25 = tile.map select(%24, %c1, %c2) : i64
        scf.for %26 = %c0 to %25 step %c1 : i64 {
          %27 = tile.map eq(%26, %c0) : i1
          %m_1 = tile.map select(%27, %23, %21) : i64
          %28 = tile.map mul(%m_1, %c128) : i64
          %m_start_1 = tile.assume %28 low=0 high=268435456 divisor=1 : i64
          %29 = tile.map add(%m_start_1, %c128) : i64
          %m_stop_1 = tile.map min(%29, %S_1) : i64
          %30 = tile.map sub(%m_stop_1, %m_start_1) : i64
          %m_length = tile.assume %30 low=1 high=128 divisor=1 : i64
          %31 = tile.map cdiv(%m_stop_1, %c256) : i64
          %q_slot = sm.take %q_1 : !sm.shared<bf16[128, 64] swizzle 128>
          %top = tile.constant value="-inf" : !tile.tile<f32[128], "t8:4 r2 t8:32">
          %32 = tile.iota axis=1 : !tile.tile<i64[1, 4], "-, t4:1">
          %33 = tile.view %top axes=[0, -1] : !tile.tile<f32[128, 1], "t8:4 r2 t8:32, -">
          %34 = tile.map eq(%32, %c0) : !tile.tile<bool[1, 4], "-, t4:1">
          %35 = tile.map select(%34, %33, %neg_inf) : !f32_128x4
          %top_1 = scf.for %n_1 = %c0 to %31 step %c1 iter_args(%top_2 = %35) -> (!f32_128x4) : i64 {
            %36 = tile.map mul(%n_1, %c256) : i64
            %n_start_1 = tile.assume %36 low=0 high=268435456 divisor=1 : i64
            %37 = tile.map add(%n_start_1, %c256) : i64
            %n_stop = tile.map min(%37, %m_stop_1) : i64
            %38 = tile.map sub(%n_stop, %n_start_1) : i64
            %n_length = tile.assume %38 low=1 high=256 divisor=1 : i64
            %k_slot = sm.take %k_1 : !sm.shared<bf16[256, 64] swizzle 128>
            %39 = sm.mma %q_slot, %k_slot contracted=[1, 1] : !tile.tile<f32[128, 256], "t8:4 r2 t8:32, r2 t4:1 r32">
            %40 = sm.await values(%39) pending=0 : !tile.tile<f32[128, 256], "t8:4 r2 t8:32, r2 t4:1 r32">
            sm.release %k_1
            %41 = tile.iota axis=1 : !tile.tile<i64[1, 256], "-, r2 t4:1 r32">
            %42 = tile.map lt(%41, %n_length) : !tile.tile<bool[1, 256], "-, r2 t4:1 r32">
            %43 = tile.iota axis=0 : !i64_128
            %44 = tile.map add(%m_start_1, %43) : !i64_128
            %45 = tile.view %44 axes=[0, -1] : !tile.tile<i64[128, 1], "t8:4 r2 t8:32, -">
            %46 = tile.iota axis=0 : !i64_256
            %47 = tile.map add(%n_start_1, %46) : !i64_256
            %48 = tile.view %47 axes=[-1, 0] : !tile.tile<i64[1, 256], "-, r2 t4:1 r32">
            %age = tile.map sub(%45, %48) : !tile.tile<i64[128, 256], "t8:4 r2 t8:32, r2 t4:1 r32">
            %49 = tile.map ge(%age, %c0) : !bool_128x256
            %50 = tile.iota axis=0 : !i64_128
            %51 = tile.map add(%m_start_1, %50) : !i64_128
            %52 = tile.view %51 axes=[0, -1] : !tile.tile<i64[128, 1], "t8:4 r2 t8:32, -">
            %53 = tile.iota axis=0 : !i64_256
            %54 = tile.map add(%n_start_1, %53) : !i64_256
            %55 = tile.view %54 axes=[-1, 0] : !tile.tile<i64[1, 256], "-, r2 t4:1 r32">
            %age_1 = tile.map sub(%52, %55) : !tile.tile<i64[128, 256], "t8:4 r2 t8:32, r2 t4:1 r32">
            %56 = tile.map lt(%age_1, %c1000) : !bool_128x256
            %57 = tile.map and(%49, %56) : !bool_128x256
            %58 = tile.map and(%42, %57) : !bool_128x256
            %59 = tile.map select(%58, %40, %neg_inf) : !tile.tile<f32[128, 256], "t8:4 r2 t8:32, r2 t4:1 r32">
            %60 = sm.warp_reduce %59 kind="max" axis=1 : !f32_128x4
            %61 = tile.map max(%top_2, %60) : !f32_128x4
            scf.yield %61 : !f32_128x4
          } {schedule = #tile.schedule<overlap = "serial">}
          %62 = tile.reduce %top_1 kind="max" axis=1 : !tile.tile<f32[128, 1], "t8:4 r2 t8:32, -">
          %top_3 = tile.view %62 axes=[0] : !tile.tile<f32[128], "t8:4 r2 t8:32">
          sm.release %q_1
          tile.store %y, %top_3 starts(%m_start_1) steps(%c1) lengths(%m_length) axes=[0] vector=1
        } {grid}
      } {grid}
    }
  }
  func.return
}

// -----

// The trip before a pipelined loop works out its mask only if that hides something.
// CHECK-LABEL: func.func @first_trip(
// CHECK:       %scores = sm.await
// CHECK-NOT:   tile.map lt
// CHECK:       scf.if
// CHECK-NEXT:  scf.yield %scores
// CHECK:       tile.map lt(%column
// CHECK-NEXT:  tile.map select
!f32_64x4 = !tile.tile<f32[64, 4], "t8:4 r2 t4:32, t4:1">
!f32_64x64 = !tile.tile<f32[64, 64], "t8:4 r2 t4:32, r2 t4:1 r8">
func.func @first_trip(%q: !tile.tensor<bf16[64, 64] unit 1 align 16 mappable>, %k: !tile.tensor<bf16["N", 64, 64] unit 2 align 16 mappable>, %top: !tile.tensor<f32[64] unit 0 align 16 mappable>, %total: !tile.tensor<f32[64] unit 0 align 16 mappable>, %N: i64) attributes {names = ["q", "k", "top", "total", "N"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero_f32 = tile.constant value="0.0" : f32
  %c64 = tile.constant value="64" : i64
  %zero_i32 = tile.constant value="0" : i32
  %N_1 = tile.assume %N low=1 high=268435456 divisor=1 : i64
  tile.stage blocks(%c1) label="first_trip" warps=4 resident=1 {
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
      %first_slot = sm.take %k_1 : !sm.shared<bf16[64, 64] swizzle 128>
      %pending = sm.mma %q_slot, %first_slot contracted=[1, 0] : !f32_64x64
      %scores = sm.await values(%pending) pending=0 : !f32_64x64
      sm.release %k_1
      %column = tile.iota axis=1 : !tile.tile<i64[1, 64], "-, r2 t4:1 r8">
      %is_real = tile.map lt(%column, %N_1) : !tile.tile<bool[1, 64], "-, r2 t4:1 r8">
      %masked = tile.map select(%is_real, %scores, %zero_f32) : !f32_64x64
      %first = sm.warp_reduce %masked kind="add" axis=1 : !f32_64x4
      %running = scf.for %i_1 = %c1 to %N_1 step %c1 iter_args(%running_1 = %first) -> (!f32_64x4) : i64 {
        %k_slot = sm.take %k_1 : !sm.shared<bf16[64, 64] swizzle 128>
        %6 = sm.mma %q_slot, %k_slot contracted=[1, 0] : !f32_64x64
        %7 = sm.await values(%6) pending=0 : !f32_64x64
        sm.release %k_1
        %12 = sm.warp_reduce %7 kind="add" axis=1 : !f32_64x4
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

// A full tile of the grid runs all its trips without the mask on its own padding, and a short one none.
// CHECK-LABEL: func.func @own_padding(
// CHECK:       %[[FULL:.*]] = tile.map ge(
// CHECK:       tile.map select(%[[FULL]], %N_1, %c0)
// CHECK:       scf.for {{.*}} iter_args
// CHECK-NOT:   tile.map select(
// CHECK:       scf.for {{.*}} iter_args
// CHECK:       tile.map select({{.*}} : !tile.tile<f32[
!f32_64x64 = !tile.tile<f32[64, 64], "t8:4 r2 t4:32, r2 t4:1 r8">
func.func @own_padding(%k: !tile.tensor<bf16[64, 64] unit 1 align 16 mappable>, %y: !tile.tensor<f32[64, 64] unit 1 align 16 mappable>, %N: i64) attributes {names = ["k", "y", "N"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %c64 = tile.constant value="64" : i64
  %zero_f32 = tile.constant value="0.0" : f32
  %zero_i32 = tile.constant value="0" : i32
  %N_1 = tile.assume %N low=1 high=268435456 divisor=1 : i64
  tile.stage blocks(%c1) label="own_padding" warps=4 resident=1 {
    %k_1 = sm.channel slots=1 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    sm.open_channels
    sm.fetch %k_1, %k starts(%zero_i32, %zero_i32) axes=[0, 1]
    %slot = sm.take %k_1 : !sm.shared<bf16[64, 64] swizzle 128>
    scf.for %start = %c0 to %N_1 step %c64 : i64 {
      %left = tile.map sub(%N_1, %start) : i64
      %least = tile.map min(%left, %c64) : i64
      %length = tile.assume %least low=1 high=64 divisor=1 : i64
      %zeros = tile.constant value="0.0" : !f32_64x64
      %total = scf.for %i = %c0 to %N_1 step %c1 iter_args(%sum = %zeros) -> (!f32_64x64) : i64 {
        %pending = sm.mma %slot, %slot contracted=[1, 0] : !f32_64x64
        %scores = sm.await values(%pending) pending=0 : !f32_64x64
        %row = tile.iota axis=0 : !tile.tile<i64[64, 1], "t8:4 r2 t4:32, -">
        %is_real = tile.map lt(%row, %length) : !tile.tile<bool[64, 1], "t8:4 r2 t4:32, -">
        %masked = tile.map select(%is_real, %scores, %zero_f32) : !f32_64x64
        %next = tile.map add(%sum, %masked) : !f32_64x64
        scf.yield %next : !f32_64x64
      }
      tile.store %y, %total starts(%c0, %c0) steps(%c1, %c1) lengths(%c64, %c64) axes=[0, 1] vector=1
    } {grid}
    sm.release %k_1
  }
  func.return
}
